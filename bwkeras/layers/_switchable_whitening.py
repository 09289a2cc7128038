"""The SwitchableWhitening layer."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bwkeras._backends import backend
from bwkeras.layers._per_example import PerExampleWhitening
from bwkeras.layers._running import LayerWithStatistics
from bwref.internal import (
    MovingAverage,
    check_number,
    few_samples_for_layer,
    published_as,
    switchable,
)


@published_as("bwkeras.layers.switchable_whitening")
@keras.saving.register_keras_serializable(package="bwkeras")
class SwitchableWhitening(PerExampleWhitening, LayerWithStatistics):
    """Whitens each example by a learned mixture of the batch's statistics and its own.

    The means are mixed by the softmax of ``mean_logits``, and the covariances by that of
    ``covariance_logits``. At inference, or when not ``trainable``, moving averages stand in for
    the batch's. Arguments that are not listed, and the call's, are as for `BatchWhitening`.

    Each covariance stays centred on its own mean, only the batch's is shrunk, and the moving
    covariance holds no ridge. The authors' layer has a momentum of 0.99, no shrinkage and
    ``initial_variance=0``, and their ``sw_type=3`` adds ``"layer"``.

    Args:
        statistics: What is mixed: ``"batch"``, and any of ``"instance"`` and ``"layer"``. The last
            is one mean and one variance over all of an example's values.
        tied: Whether the covariances go by ``mean_logits`` too.
        initial_variance: The diagonal that the moving covariance starts with.

    Example:
        >>> layer = SwitchableWhitening(statistics=["batch", "instance", "layer"])
        >>> _ = layer(np.ones((2, 8, 8, 32), "float32"), training=True)
        >>> tuple(layer.mean_logits.shape)
        (3,)
    """

    def __init__(
        self,
        axis: int = -1,
        momentum: float | str = "auto",
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        *,
        method: str | None = None,
        group_size: int | None = 16,
        shrinkage: float | str | None = None,
        iterations: int = 5,
        statistics: Sequence[str] = ("batch", "instance"),
        tied: bool = False,
        synchronized: bool = False,
        initial_variance: float = 1.0,
        **kwargs: Any,
    ) -> None:
        settings = {"axis": axis, "epsilon": epsilon, "method": method, "iterations": iterations}
        settings |= {"group_size": group_size, "momentum": momentum, "synchronized": synchronized}
        super().__init__(settings | {"shrinkage": shrinkage}, center, scale, **kwargs)
        self.statistics, self.tied = switchable.checked_kinds(statistics), bool(tied)
        self.initial_variance = check_number("initial_variance", initial_variance)
        self.covariance_logits: Any = None

    def _warning(self, shape: Sequence[int | None]) -> str | None:
        return None if self.synchronized else few_samples_for_layer(self._settings, shape)

    def build(self, input_shape: Sequence[int | None]) -> None:
        groups = self._settings.groups(input_shape)
        super().build(input_shape)
        logits = {"shape": (len(self.statistics),), "initializer": "ones", "autocast": False}
        self.mean_logits = self.add_weight(name="mean_logits", **logits)
        if not self.tied:
            self.covariance_logits = self.add_weight(name="covariance_logits", **logits)
        self.moving_mean = self._add_statistic("moving_mean", (groups.features,), "zeros")
        start = np.tile(self.initial_variance * np.eye(groups.size), (groups.count, 1, 1))
        self.moving_covariance = self._add_statistic(
            "moving_covariance", groups.shape, lambda _, dtype: backend.tensor(start, dtype)
        )
        self._add_steering(self._settings, groups.features)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        xp, x, gamma, beta, mask = self._arguments(inputs, mask)
        logits = (self.mean_logits, self.mean_logits if self.tied else self.covariance_logits)
        parameters = switchable.Parameters(gamma, beta, *map(self._read, logits))
        state = self._state()
        trains, settings = training and self.trainable, self._settings
        replicas = backend.replicas(x, settings.synchronized) if trains else None
        y, batch = switchable.whiten(
            xp, settings, self.statistics, x, parameters, None if trains else state, mask, replicas
        )
        if batch is not None:
            self._assign(MovingAverage(xp, settings).update(state, batch, replicas))
        return backend.tensor(y, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"tied": self.tied, "initial_variance": self.initial_variance}
        return {**super().get_config(), **own, "statistics": list(self.statistics)}
