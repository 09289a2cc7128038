"""What the layers with moving statistics share: their state, and how files hold it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bwkeras._backends import statistics_dtype
from bwkeras.layers._norm import WhiteningNorm
from bwref.internal import Settings, State, state_from, steering_shape

_STEERING = "steering"


class LayerWithStatistics(WhiteningNorm):
    """Has a moving mean and moving matrices, and ``moving_steering`` if it needs that.

    The steering has no part in any prediction. So a file holds it by name and outside the numbered
    weights, and loads whether or not both the file and the layer have it.
    """

    moving_steering: Any = None

    @property
    def _moving_matrix(self) -> Any:
        return self.moving_covariance

    def _add_statistic(self, name: str, shape: tuple[int, ...], initializer: Any) -> Any:
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer,
            dtype=statistics_dtype(self),
            trainable=False,
            autocast=False,
        )

    def _add_steering(self, settings: Settings, features: int) -> None:
        if settings.needs_steering:
            shape = steering_shape(features)
            self.moving_steering = self._add_statistic("moving_steering", shape, "zeros")

    @property
    def _statistics(self) -> list[Any]:
        variables = (self.moving_mean, self._moving_matrix, self.moving_steering)
        return [variable for variable in variables if variable is not None]

    def _state(self) -> State:
        return state_from(*map(self._read, self._statistics))

    def _assign(self, state: State) -> None:
        for variable, value in zip(self._statistics, state, strict=True):
            variable.assign(value)

    def save_own_variables(self, store: Any) -> None:
        entries: dict[str, Any] = {}
        super().save_own_variables(entries)
        numbered, named = _split(entries)
        if self.moving_steering is not None:
            named[_STEERING] = numbered.pop(self._place_of_steering())
        for key, value in _joined(numbered, named).items():
            store[key] = value

    def load_own_variables(self, store: Any) -> None:
        numbered, named = _split(store)
        steering = named.pop(_STEERING, None)
        if self.moving_steering is not None:
            fresh = np.zeros(self.moving_steering.shape)
            numbered.insert(self._place_of_steering(), fresh if steering is None else steering)
        super().load_own_variables(_joined(numbered, named))

    def _place_of_steering(self) -> int:
        return [id(weight) for weight in self.weights].index(id(self.moving_steering))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # A model saved in format 3 or earlier had no shrinkage, and goes on training without.
        # A BatchNormalization's config lacks `iterations` too, and gets the default.
        older = "iterations" in config and "shrinkage" not in config
        return super().from_config({**config, "shrinkage": 0} if older else config)


def _split(store: Any) -> tuple[list[Any], dict[str, Any]]:
    """A layer's entries in a file: Keras's numbered weights in their order, and ours by name."""
    keys = list(store.keys())
    numbered = [store[key] for key in sorted(filter(str.isdecimal, keys), key=int)]
    return numbered, {key: store[key] for key in keys if not key.isdecimal()}


def _joined(numbered: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    return {str(index): value for index, value in enumerate(numbered)} | named
