"""A layer that tracks both Σ and G. Neither affects training, so one run compares them exactly."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from bwkeras._backends import backend
from bwkeras._diversity import ESTIMATES
from bwkeras.layers import BatchWhitening
from bwref import Diversity, RunningState
from bwref.internal import MovingAverage, estimated_whitening, extended, namespace_of, step


class TwoEstimates(BatchWhitening):
    """Infers by the moving Σ, or by the moving G inside `by_whitening`.

    With `diversity`, it also sums up how every batch's Σ and G vary.
    """

    def __init__(self, *, diversity: bool = False, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._tracks_diversity = diversity

    def build(self, input_shape: Sequence[int | None]) -> None:
        super().build(input_shape)
        shape = tuple(self.moving_covariance.shape)
        self.moving_whitening = self._add_statistic("moving_whitening", shape, _identities)
        # A variable, so that one traced function predicts both ways.
        self.uses_whitening = self._add_statistic("uses_whitening", (), "zeros")
        if self._tracks_diversity:
            self._sums = [
                self._add_statistic(name, (2, *shape) if index else (), "zeros")
                for index, name in enumerate(Diversity._fields)
            ]

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        x, gamma, beta = self._read_batch(inputs), self._read(self.gamma), self._read(self.beta)
        xp, settings, state = namespace_of(x), self._settings, self._state()
        moving_whitening = self._read(self.moving_whitening)
        if not training:
            chosen = self._read(self.uses_whitening) > 0
            whitening = xp.where(chosen, moving_whitening, estimated_whitening(xp, settings, state))
            y = step.infer(xp, settings, x, gamma, beta, state, whitening=whitening)
            return backend.tensor(y, self.compute_dtype)

        replicas = backend.replicas(x, settings.synchronized)
        y, batch = step.whiten_batch(xp, settings, x, gamma, beta, None, replicas)
        for estimate, matrix in (("covariance", state.matrix), ("whitening", moving_whitening)):
            average = MovingAverage(xp, replace(settings, estimate=estimate))
            new = average.update(RunningState(state.mean, matrix), batch, replicas)
            getattr(self, f"moving_{estimate}").assign(new.matrix)
        self.moving_mean.assign(new.mean)
        if self._tracks_diversity:
            both = xp.stack([batch.covariance, batch.whitening])
            sums = extended(Diversity(*map(self._read, self._sums)), both)
            for variable, value in zip(self._sums, sums, strict=True):
                variable.assign(value)
        return backend.tensor(y, self.compute_dtype)

    def diversities(self) -> dict[str, Diversity]:
        """By the name of the estimate."""
        length, mean, scatter = (np.asarray(sums.numpy(), np.float64) for sums in self._sums)
        return {
            name: Diversity(int(length), mean[i], scatter[i]) for i, name in enumerate(ESTIMATES)
        }


def trackers(model: keras.Model) -> list[TwoEstimates]:
    return [layer for layer in model.layers if isinstance(layer, TwoEstimates)]


@contextmanager
def by_whitening(model: keras.Model) -> Iterator[None]:
    def switch(value: float) -> None:
        for layer in trackers(model):
            layer.uses_whitening.assign(value)

    switch(1.0)
    try:
        yield
    finally:
        switch(0.0)


def copy_weights(tracked: keras.Model, plain: keras.Model) -> keras.Model:
    """Fill the same network, built of plain layers, which anyone can load."""
    for source, target in zip(tracked.layers, plain.layers, strict=True):
        target.set_weights(source.get_weights()[: len(target.weights)])
    return plain


def _identities(shape: tuple[int, int, int], dtype: str) -> Any:
    return keras.ops.tile(keras.ops.eye(shape[-1], dtype=dtype)[None], (shape[0], 1, 1))
