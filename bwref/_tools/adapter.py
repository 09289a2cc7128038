"""What the tools need of a framework. Keras and PyTorch each implement it once."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bwref._tools.views import NormView

ENDS = "ends"
"""In place of names, this stands for a model's first and last batch norm."""

COLOR_CHANNELS = 4

Observe = Callable[[str, Any, Any], None]
"""Is shown a norm's path, its input and its mask or None, as the framework's own tensors."""

ObserveFitted = Callable[[str, Any, bool], None]
"""Is shown a fitted layer's path, its output as NumPy's rows, and whether it subtracts a mean."""


@dataclass(frozen=True, eq=False)
class Operation:
    """One step of a model's computation in training."""

    layer: Any  # None for a plain function
    sources: Sequence["Operation"]  # the steps that make its inputs
    is_dropout: bool
    has_weights: bool
    is_dense: bool = False


class Adapter(Protocol):
    """One model. Its layers go by their paths, and are otherwise opaque to the tools."""

    layer_class: type
    """The base class of the framework's layers."""

    # How messages refer to things
    label: str  # the model
    batch_norm: str  # the framework's own norm
    selector: str  # the argument of `convert` that chooses norms

    def batch_norms(self) -> dict[str, Any]:
        """The framework's own batch norms, once each and in the model's order."""

    def named(self, name: str) -> list[Any]:
        """The layers of any kind that a user may mean by ``name``."""

    def is_frozen(self, path: str) -> bool:
        """Whether this norm belongs to a part of the model that does not learn."""

    def obstacle(self, norm: Any) -> str | None:
        """Why this batch norm cannot be replaced, as words that follow its name."""

    def operations(self) -> Sequence[Operation]:
        """The model's steps, each after its sources."""

    def learns_from_pixels(self) -> bool:
        """Whether a 2D convolution takes at most `COLOR_CHANNELS`, with no `PatchWhitening`."""

    def view(self, norm: Any) -> NormView:
        """A batch norm or one of ours, which must have running statistics."""

    def watching(self, norms: Mapping[str, Any], observe: Observe) -> AbstractContextManager[None]:
        """A scope in which ``observe`` comes before each call of these norms.

        They go by their running statistics. Whatever is stored in the model is undone at the end.
        """

    def watching_fitted(self, observe: ObserveFitted) -> AbstractContextManager[None]:
        """A scope in which ``observe`` follows each call of a `Whitening` or a `PatchWhitening`."""

    def examples(self, batch: Any) -> int:
        """How many examples a batch holds."""

    def run(self, batch: Any) -> None:
        """Call the model at inference, within `watching`."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A scope that seeds the global generators of Python and NumPy, and then restores them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def advice_on_pixels(adapter: Adapter) -> list[str]:
    """The part of the manual's advice that no change of a norm carries out, if it applies."""
    advice = (
        "To train on images from scratch, also try PatchWhitening before the first convolution, "
        "with the batch norms kept. On CIFAR-10 that saved about as much time as whitening them."
    )
    return [advice] if adapter.learns_from_pixels() else []
