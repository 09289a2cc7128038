"""Keras callbacks."""

import math
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

import bwref
from bwkeras._inspect.layers import find
from bwkeras._inspect.norms import KerasNorm
from bwkeras.layers import BatchWhitening

__all__ = ["WhiteningMonitor"]


class WhiteningMonitor(keras.callbacks.Callback):
    """Adds each whitening layer's conditioning and noise to the logs of every epoch.

    Put it before ``TensorBoard`` or ``CSVLogger`` in the list of callbacks. The keys are:

    - ``PATH/condition``: the largest condition number of a group's moving covariance, or the
      square of that of its moving whitening matrix.
    - ``PATH/diversity`` and ``PATH/normalized_diversity``: the δ and δ̃ of `bwref.diversity` over
      the epoch's batches, for the matrix that the layer averages, as means over its entries.

    Each batch's matrix is recovered from the step that the moving average took, so the model is
    not changed. That needs ``steps_per_execution=1``. The diversity is NaN where there was no step,
    as in a frozen layer, and too high for a layer that is called twice in a step. A short batch
    counts with the weight that `bwref.RunningEstimator` gives it.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), BatchWhitening(name="white")])
        >>> model.compile("sgd", "mse")
        >>> x = np.random.default_rng(0).normal(size=(256, 4))
        >>> sorted(model.fit(x, x, callbacks=[WhiteningMonitor()], verbose=0).history)
        ['loss', 'white/condition', 'white/diversity', 'white/normalized_diversity']
    """

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if not find(self.model, BatchWhitening) and self.model.built:
            raise ValueError(
                f"The model {self.model.name!r} has no BatchWhitening layer to monitor"
            )
        if (steps := self.model.steps_per_execution) != 1:
            raise ValueError(
                "WhiteningMonitor must see every batch, so compile with `steps_per_execution=1`. "
                f"Received: steps_per_execution={steps}"
            )

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._averages = {path: average for path, _, average in self._read()}
        self._diversities: dict[str, bwref.Diversity] = {}

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        for path, norm, new in self._read():
            old, self._averages[path] = self._averages.get(path), new
            if old is None or np.array_equal(old, new):
                continue
            matrices = old + (new - old) / (1 - norm.settings.momentum)
            entries = np.concatenate([part.ravel() for part in _unpadded(norm, matrices)])
            so_far = self._diversities.get(path)
            self._diversities[path] = (
                so_far.update(entries) if so_far else bwref.diversity([entries])
            )

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = {} if logs is None else logs
        for path, norm, average in self._read():
            # BN's groups of one would always give 1, so its features are taken together.
            if norm.settings.method == "bn":
                condition = average.max() / average.min()
            else:
                condition = max(np.linalg.cond(part).max() for part in _unpadded(norm, average))
            logs[f"{path}/condition"] = float(condition) ** (
                1 + (norm.settings.estimate == "whitening")
            )
            seen = self._diversities.get(path)
            logs[f"{path}/diversity"] = float(seen.deviation.mean()) if seen else math.nan
            normalized = float(seen.normalized.mean()) if seen else math.nan
            logs[f"{path}/normalized_diversity"] = normalized

    def _read(self) -> list[tuple[str, KerasNorm, NDArray[np.float64]]]:
        # On JAX it is reading `self.model` that brings the variables up to date.
        layers = find(self.model, BatchWhitening)
        norms = {path: KerasNorm(layer) for path, layer in layers.items() if layer.built}
        return [(path, norm, norm.spread()) for path, norm in norms.items()]


def _unpadded(norm: KerasNorm, matrices: NDArray[Any]) -> list[NDArray[Any]]:
    return [np.asarray(part) for part in norm.groups.unpad(matrices)]
