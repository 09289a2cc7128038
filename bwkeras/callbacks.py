"""Keras callbacks."""

import math
import warnings
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

import bwref
from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import find
from bwkeras._inspect.norms import KerasNorm, norms_of
from bwkeras._surgery.adapter import KerasAdapter
from bwkeras._surgery.recalibrate import recalibrate_in_training
from bwkeras.layers import BatchWhitening
from bwref.internal import check_count, pooling

__all__ = ["Recalibrate", "WhiteningMonitor"]


class Recalibrate(keras.callbacks.Callback):
    """Makes the norms' moving statistics exact before each validation, and at the end of ``fit``.

    Even an average that keeps up cannot see the weights' last update. With this callback the
    validation scores show what the weights can do, so ``EarlyStopping`` and ``ModelCheckpoint``
    choose by that, and keep the statistics that were scored. It does what `bwkeras.recalibrate`
    does, and does not change the training. Frozen norms keep their statistics.

    An epoch without validation is recalibrated at its end, so there list this callback before a
    ``ModelCheckpoint``.

    Args:
        data: Training inputs, as for `bwkeras.recalibrate`. A stream may be endless.
        examples: About how many of them to use, up to 1 GiB. They are read once and kept: a fixed
            random choice from arrays, or the start of a stream, so shuffle that.

    Example:
        >>> norm = BatchWhitening()
        >>> model = keras.Sequential([keras.Input((1,)), norm])
        >>> model.compile("sgd", "mse")
        >>> x = np.array([[1.0], [3.0], [5.0], [7.0]])
        >>> _ = model.fit(x, x, batch_size=2, callbacks=[Recalibrate(x)], verbose=0)
        >>> float(norm.moving_mean[0])
        4.0
    """

    def __init__(self, data: Any, *, examples: int = 2048) -> None:
        super().__init__()
        self._data, self._examples = data, check_count("examples", examples, 1)
        self._batches: list[Any] = []
        self._stale = False

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if self.model.built:  # A trial, so that a fault in the model or the data costs no epoch
            norms = norms_of(self.model, switchable=True)
            pooling.collect(KerasAdapter(self.model), norms, self._sample())

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._stale = True

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        if self._stale:  # It is not outside `fit`.
            self._recalibrate()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._stale:
            self._recalibrate()

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        # Once more, since `EarlyStopping` or an optimizer's average may have replaced the weights.
        self._recalibrate()

    def _sample(self) -> list[Any]:
        """Only a built model can tell a tuple of its inputs from inputs and labels."""
        if not self._batches:
            self._batches = model_data.sample(self.model, self._data, self._examples)
        return self._batches

    def _recalibrate(self) -> None:
        self._stale = False
        try:
            recalibrate_in_training(self.model, self._sample())
        except pooling.NotFiniteError as error:
            # A run that diverges must go on to `TerminateOnNaN`, or to its best weights.
            warnings.warn(f"The statistics were not recalibrated. {error}", stacklevel=2)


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
            matrices = old + (new - old) / norm.last_weights()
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
        return [(path, norm, norm.second_moments()) for path, norm in norms.items()]


def _unpadded(norm: KerasNorm, matrices: NDArray[Any]) -> list[NDArray[Any]]:
    return [np.asarray(part) for part in norm.groups.unpad(matrices)]
