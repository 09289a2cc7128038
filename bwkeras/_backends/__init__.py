"""What differs between Keras's backends. Each has a module here, which is a `Backend`."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras

from bwref.internal import Replicas

__all__ = ["Backend", "backend", "output_dtype", "statistics_dtype"]


class Backend(Protocol):
    def tensor(self, value: Any, dtype: str) -> Any:
        """A variable, an array or a tensor, as a native tensor of ``dtype``.

        ``keras.ops`` is avoided, since it turns float64 into float32 on JAX and PyTorch.
        """

    def replicas(self, x: Any, synchronized: bool) -> Replicas | None:
        """Those that run this step, or None if ``x`` is the whole batch."""

    def keeping_native_state(self, layers: Sequence[Any]) -> AbstractContextManager[None]:
        """A scope that undoes what calls change outside Keras's variables.

        ``layers`` is a model, and then all the layers inside it.
        """

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """A scope in which what layers draw outside Keras's own seeds follows from ``seed``."""

    # For a training step with several updates, written once with assignments

    def train_step(self, model: keras.Model, step: Callable[[Any], Any], *arguments: Any) -> Any:
        """``step(data)`` in the form that Keras asks of ``train_step``, which on JAX is pure."""

    def replica_in_fit(self) -> tuple[Any, int]:
        """The index of the replica that runs this step of ``fit``, and the number of them."""

    def descend(
        self, model: keras.Model, optimizer: Any, weights: Sequence[Any], loss_of: Callable[[], Any]
    ) -> Any:
        """One update of ``weights``, which are a part of ``model``. Returns the loss before it."""


def output_dtype(layer: keras.Layer) -> str:
    """That of the layer's policy, even if it computes in a wider one."""
    return str(layer.dtype_policy.compute_dtype)


def statistics_dtype(layer: keras.Layer) -> str:
    """What a norm measures, multiplies and stores in: half precision is too coarse for that."""
    return "float64" if layer.variable_dtype == "float64" else "float32"


_SUPPORTED = ("tensorflow", "jax", "torch")

if keras.backend.backend() not in _SUPPORTED:
    raise ImportError(
        f"bwkeras runs on the Keras backends {_SUPPORTED}. "
        f"Received: KERAS_BACKEND={keras.backend.backend()!r}"
    )

backend: Backend = importlib.import_module(f"{__name__}.{keras.backend.backend()}")
