"""Keras callbacks."""

import math
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from numpy.typing import NDArray

import bwref
from bwkeras import _diversity
from bwkeras._backends import keras_private
from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import find
from bwkeras._inspect.norms import KerasNorm, norms_of
from bwkeras._surgery.adapter import KerasAdapter
from bwkeras._surgery.recalibrate import recalibrate_in_training
from bwkeras.layers import BatchWhitening
from bwref.internal import (
    check_choice,
    check_count,
    estimated_whitening,
    extended,
    namespace_of,
    pooling,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    """Follows each whitening layer's conditioning and noise, and draws the paper's Figure 6.

    At the end of each epoch it adds these keys to the logs. They reach the ``History``, and any
    ``TensorBoard`` or ``CSVLogger`` that comes later in the list, but not the progress line.

    - ``PATH/condition``: the largest condition number of a group's moving covariance, or the
      square of that of its moving whitening matrix.
    - ``PATH/diversity`` and ``PATH/normalized_diversity``: the δ and δ̃ of `bwref.diversity` over
      the epoch's batches, for the matrix that the layer averages, as means over its entries.

    Each batch's matrix is recovered from the step that the moving average took, so the model is
    not changed. That needs ``steps_per_execution=1``. The diversity is NaN where there was no step,
    as in a frozen layer, and too high for a layer that is called twice in a step. A short batch
    counts with the weight that `bwref.RunningEstimator` gives it.

    Attributes:
        diversities: For each layer's path, a `bwref.Diversity` of Σ under ``"covariance"`` and one
            of G under ``"whitening"``, over all batches of the latest ``fit``. Each has the entries
            of all groups in one vector. Σ holds the layer's shrinkage and ridge. ItN's G does not
            tell its Σ, so a layer that averages that G has only the second.

    Example:
        >>> model = keras.Sequential([keras.Input((4,)), BatchWhitening(name="white")])
        >>> model.compile("sgd", "mse")
        >>> x, monitor = np.random.default_rng(0).normal(size=(256, 4)), WhiteningMonitor()
        >>> sorted(model.fit(x, x, callbacks=[monitor], verbose=0).history)
        ['loss', 'white/condition', 'white/diversity', 'white/normalized_diversity']
        >>> monitor.diversities["white"]["whitening"].deviation.shape
        (16,)
    """

    def __init__(self) -> None:
        super().__init__()
        self.diversities: dict[str, dict[str, bwref.Diversity]] = {}
        self._logged: set[str] = set()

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
        self.diversities = {}
        for bar in keras_private.progress_bars():
            bar.on_epoch_end = partial(self._without_own_keys, type(bar).on_epoch_end, bar)

    def _without_own_keys(self, show: Any, bar: Any, epoch: int, logs: Any = None) -> None:
        show(bar, epoch, {key: x for key, x in (logs or {}).items() if key not in self._logged})

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._averages = {path: average for path, _, average in self._read()}
        self._of_epoch: dict[str, bwref.Diversity] = {}

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        for path, norm, new in self._read():
            old, self._averages[path] = self._averages.get(path), new
            if old is None or np.array_equal(old, new):
                continue
            both = _both_estimates(norm, old + (new - old) / norm.last_weights())
            _extend(self._of_epoch, path, both[norm.settings.estimate])
            for estimate, entries in both.items():
                _extend(self.diversities.setdefault(path, {}), estimate, entries)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        for path, norm, average in self._read():
            # BN's groups of one would always give 1, so its features are taken together.
            if norm.settings.method == "bn":
                condition = average.max() / average.min()
            else:
                condition = max(np.linalg.cond(part).max() for part in _unpadded(norm, average))
            seen = self._of_epoch.get(path)
            own = {
                f"{path}/condition": float(condition)
                ** (1 + (norm.settings.estimate == "whitening")),
                f"{path}/diversity": float(seen.deviation.mean()) if seen else math.nan,
                f"{path}/normalized_diversity": float(seen.normalized.mean()) if seen else math.nan,
            }
            self._logged.update(own)
            if logs is not None:
                logs.update(own)

    def plot(self, layer: str | None = None) -> "Figure":
        """Histograms of δ and δ̃ over the entries of Σ and of G, as a matplotlib figure.

        Args:
            layer: A key of ``diversities``. By default all layers are taken together.
        """
        if not self.diversities:
            raise ValueError("The monitor has seen no layer learn yet: pass it to `fit`")
        paths = list(self.diversities)
        paths = paths if layer is None else [check_choice("layer", layer, paths)]
        parts: dict[str, list[bwref.Diversity]] = {}
        for path in paths:
            for estimate, diversity in self.diversities[path].items():
                parts.setdefault(estimate, []).append(diversity)
        title = paths[0] if len(paths) == 1 else f"all {len(paths)} layers"
        return _diversity.draw(_diversity.summary(parts), title)

    def _read(self) -> list[tuple[str, KerasNorm, NDArray[np.float64]]]:
        # On JAX it is reading `self.model` that brings the variables up to date.
        layers = find(self.model, BatchWhitening)
        norms = {path: KerasNorm(layer) for path, layer in layers.items() if layer.built}
        return [(path, norm, norm.second_moments()) for path, norm in norms.items()]


def _both_estimates(norm: KerasNorm, matrices: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """The entries of a batch's Σ and G, given the ``matrices`` that the layer averages."""
    both: dict[str, Any]
    if norm.settings.estimate == "covariance":
        state = bwref.RunningState(norm.mean(), matrices)
        whitening = estimated_whitening(namespace_of(matrices), norm.settings, state)
        both = {"covariance": matrices, "whitening": whitening}
    elif norm.settings.method.startswith("itn"):
        both = {"whitening": matrices}
    else:
        both = {
            "covariance": np.linalg.inv(matrices.swapaxes(1, 2) @ matrices),
            "whitening": matrices,
        }
    return {
        estimate: np.concatenate([part.ravel() for part in _unpadded(norm, stack)])
        for estimate, stack in both.items()
    }


def _unpadded(norm: KerasNorm, matrices: Any) -> list[NDArray[Any]]:
    return [np.asarray(part) for part in norm.groups.unpad(matrices)]


def _extend(diversities: dict[str, bwref.Diversity], key: str, entries: NDArray[Any]) -> None:
    diversities[key] = extended(diversities.get(key, bwref.Diversity(0, 0.0, 0.0)), entries)
