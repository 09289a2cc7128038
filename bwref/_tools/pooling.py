"""The norms' statistics over a whole data set, merged batch by batch."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.checks import listing
from bwref._matrices.moments import Moments
from bwref._tools.adapter import Adapter
from bwref._tools.views import NormView


class NotFiniteError(ValueError):
    """A norm's input holds NaN or infinity."""


class Pooled(NamedTuple):
    moments: Moments
    batches: int
    examples: int  # in the model's batches, counted again for each call of the norm

    def samples(self, batch_size: int) -> float:
        """How many samples reach the norm in a batch of so many examples."""
        return float(self.moments.count) / self.examples * batch_size

    def store(self, view: NormView, batch_size: int | None = None) -> None:
        """Give a norm these statistics, for training on ``batch_size`` examples or as it has."""
        samples = None if batch_size is None else self.samples(batch_size)
        view.store(self.moments, self.batches, samples)


def collect(
    adapter: Adapter,
    norms: Mapping[str, Any],
    batches: Iterable[Any],
    successors: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
) -> dict[str, Pooled]:
    """The moments of each norm's input, with dropout off. The model is not changed.

    Each norm goes by the statistics collected so far. They tend to those of inference, as a batch's
    own do not, so later norms see the right inputs after a single pass.

    Given ``successors``, the norms keep to their own running statistics instead, and each input is
    measured in the groups of the layer that will take that norm's place. ``batch_size`` is for
    `Pooled.store`.
    """
    pooled: dict[str, Pooled] = {}

    def observe(path: str, inputs: Any, mask: Any) -> None:
        view = adapter.view((successors or norms)[path])
        moments = view.measure(inputs, mask)
        if not np.isfinite(moments.covariance).all():
            raise NotFiniteError(
                f"`data` must give finite activations, but the input of {path!r} holds NaN or "
                f"infinity, or overflows, in batch {number}"
            )
        if moments.count == 0:
            return
        if so_far := pooled.get(path):
            merged = so_far.moments.merge(moments)
            pooled[path] = Pooled(merged, so_far.batches + 1, so_far.examples + examples)
        else:
            pooled[path] = Pooled(moments, 1, examples)
        if not successors:
            pooled[path].store(view, batch_size)

    number = examples = 0
    with adapter.watching(norms, observe):
        for batch in batches:
            number, examples = number + 1, adapter.examples(batch)
            adapter.run(batch)
    if not pooled:
        raise ValueError("`data` holds no samples that reach a norm layer")
    return pooled


def recalibrate(
    adapter: Adapter,
    norms: Mapping[str, Any],
    batches: Iterable[Any],
    spared: Mapping[str, Sequence[str]],
) -> None:
    """Give ``norms`` the statistics of ``batches``: all of them, or after any error none.

    ``spared`` has, for each reason, the paths of norms that keep their statistics.
    """
    chosen = {
        path: norm
        for path, norm in norms.items()
        if not any(path in paths for paths in spared.values())
    }
    if not chosen:
        raise ValueError(" ".join(["No norm layer can be recalibrated.", *_sentences(spared)]))
    pooled = collect(adapter, chosen, batches)

    # Before anything is stored, since a warning may be set to raise.
    unseen = [path for path in chosen if path not in pooled]
    for sentence in _sentences({**spared, "no sample reached them": unseen}):
        warnings.warn(sentence, stacklevel=3)

    views = {path: adapter.view(chosen[path]) for path in pooled}
    if copied := [path for path, view in views.items() if view.has_only_copied_weights()]:
        warnings.warn(
            f"{listing(copied)} have trained weights but have never seen a batch, so their "
            "shrinkage is not known, and they get none. First copy the trained model's statistics "
            "too, or call this one in training mode on one batch of the usual size.",
            stacklevel=3,
        )
    before = [(view, x, view.read(x)) for view in views.values() for x in view.stored_variables()]
    try:
        for path, view in views.items():
            pooled[path].store(view)
    except BaseException:
        for view, variable, values in before:
            view.write(variable, values)
        raise


def _sentences(spared: Mapping[str, Sequence[str]]) -> list[str]:
    return [
        f"These layers keep their statistics, as {reason}: {listing(paths)}."
        for reason, paths in spared.items()
        if paths
    ]
