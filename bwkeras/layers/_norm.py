"""What the four whitening norms share: their settings, a scale and a shift, and their files."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import keras
from keras import constraints, initializers, regularizers

from bwkeras._backends import backend, statistics_dtype
from bwkeras.layers import _inputs, _stored
from bwref.internal import DEFAULT_METHOD, Settings, checked_once, stored

_ROLES = {"initializer": initializers, "regularizer": regularizers, "constraint": constraints}
_WEIGHT_ARGUMENTS = {
    f"{weight}_{role}": module for weight in ("beta", "gamma") for role, module in _ROLES.items()
}


class WhiteningNorm(keras.layers.Layer):
    """Has an attribute for each of its ``settings``, which are fields of `Settings`.

    ``kwargs`` may hold the initializers, regularizers and constraints of ``gamma`` and ``beta``.
    """

    def __init__(self, settings: dict[str, Any], center: bool, scale: bool, **kwargs: Any) -> None:
        given = {"gamma_initializer": "ones", "beta_initializer": "zeros", **kwargs}
        of_weights = {name: given.pop(name, None) for name in _WEIGHT_ARGUMENTS}
        super().__init__(**{**given, "autocast": False})  # Float32 inputs must not be narrowed.
        for name, value in of_weights.items():
            setattr(self, name, _WEIGHT_ARGUMENTS[name].get(value))
        method = DEFAULT_METHOD if settings["method"] is None else settings["method"]
        checked = Settings(**{**settings, "method": method})
        for name, value in settings.items():
            follows_method = name == "shrinkage" and value is None
            setattr(self, name, None if follows_method else getattr(checked, name))
        self.center, self.scale, self.supports_masking = bool(center), bool(scale), True
        self.gamma: Any = None
        self.beta: Any = None

    @property
    def _setting_names(self) -> list[str]:
        return [field.name for field in fields(Settings) if hasattr(self, field.name)]

    @property
    def _settings(self) -> Settings:
        # Read afresh, so that setting `layer.momentum` works as it does on BatchNormalization.
        return checked_once(**{name: getattr(self, name) for name in self._setting_names})

    def _add_recovery(self, input_shape: Sequence[Any], features: int, **of_gamma: Any) -> None:
        """Add ``gamma`` and ``beta``. ``of_gamma`` overrides the first's shape and initializer."""
        for name, wanted, own in (("gamma", self.scale, of_gamma), ("beta", self.center, {})):
            if wanted:
                roles = {role: getattr(self, f"{name}_{role}") for role in _ROLES}
                arguments = {"shape": (features,), **roles, **own}
                setattr(self, name, self.add_weight(name=name, autocast=False, **arguments))
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes={self.axis: features})

    def _checked(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        """The input with a known number of features, and the mask as a boolean tensor."""
        _inputs.require_dense_and_real(self, inputs)
        _inputs.require_whole_samples(self, inputs, mask)
        mask = None if mask is None else backend.tensor(mask, "bool")
        return _inputs.with_known_features(self, inputs), mask

    def _read(self, value: Any) -> Any:
        return None if value is None else backend.tensor(value, statistics_dtype(self))

    @property
    def _meaning(self) -> dict[str, Any]:
        """The settings that its saved weights record."""
        estimate = {"estimate": self.estimate} if hasattr(self, "estimate") else {}
        return stored.meaning(self._settings.method, self.iterations) | estimate

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        _stored.write_settings(store, self._meaning)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(_stored.without_settings(store, self._meaning))

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        config |= {name: getattr(self, name) for name in (*self._setting_names, "center", "scale")}
        for name, module in _WEIGHT_ARGUMENTS.items():
            config[name] = module.serialize(getattr(self, name))
        return config
