"""The layers that whiten each example by statistics of its own."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import keras

from bwkeras._backends import backend
from bwkeras.layers import _exporting, _inputs, _masks, _recovery
from bwkeras.layers._method import LayerWithMethod
from bwref.internal import (
    Namespace,
    Settings,
    check_axis,
    check_count,
    checked_once,
    group,
    instance,
    refuse,
)


class PerExampleWhitening(LayerWithMethod):
    """What the family shares: settings, a scale and a shift, masks and dtypes."""

    def __init__(self, settings: dict[str, Any], center: bool, scale: bool, **kwargs: Any) -> None:
        given = {"gamma_initializer": "ones", "beta_initializer": "zeros", **kwargs}
        own = {
            name: module.get(given.pop(name, None)) for name, module in _recovery.ARGUMENTS.items()
        }
        super().__init__(settings["method"], **given)
        settings = settings | {"method": self.method}
        checked = Settings(**settings)
        for name, value in (own | {name: getattr(checked, name) for name in settings}).items():
            setattr(self, name, value)
        self.center, self.scale, self.supports_masking = bool(center), bool(scale), True
        self.gamma: Any = None
        self.beta: Any = None

    @property
    def _setting_names(self) -> list[str]:
        return [field.name for field in fields(Settings) if hasattr(self, field.name)]

    @property
    def _settings(self) -> Settings:
        return checked_once(**{name: getattr(self, name) for name in self._setting_names})

    def build(self, input_shape: Sequence[int | None]) -> None:
        features = check_axis(self.axis, input_shape)
        if self.axis % len(input_shape) == 0:
            raise refuse(
                "axis", self.axis, "another axis than the first, which counts the examples"
            )
        if message := self._warning(input_shape):
            warnings.warn(f"{message} (Layer {self.name!r})", stacklevel=1)
        for name, wanted in (("gamma", self.scale), ("beta", self.center)):
            roles = {role: getattr(self, f"{name}_{role}") for role in _recovery.ROLES}
            if wanted:
                setattr(
                    self,
                    name,
                    self.add_weight(name=name, shape=(features,), autocast=False, **roles),
                )
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes={self.axis: features})

    def _warning(self, shape: Sequence[int | None]) -> str | None:
        raise NotImplementedError

    def _arguments(self, inputs: Any, mask: Any) -> tuple[Namespace, Any, Any, Any, Any]:
        """The namespace, x, the scale, the shift and the mask, as the core takes them."""
        _inputs.require_dense_and_real(self, inputs)
        inputs = _inputs.with_known_features(self, inputs)
        _masks.require_whole_samples(self, inputs, mask)
        x, gamma, beta = map(self._read, (inputs, self.gamma, self.beta))
        xp = backend.namespace(x)
        # Under TF32 the small matrices are in float64, which the formats of an export lack.
        xp = xp.without_tf32() if xp.tf32 and _exporting.is_exporting() else xp
        return xp, x, gamma, beta, None if mask is None else backend.tensor(mask, "bool")

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in (*self._setting_names, "center", "scale")}
        return {**super().get_config(), **plain, **_recovery.config_of(self)}


@keras.saving.register_keras_serializable(package="bwkeras")
class InstanceWhitening(PerExampleWhitening):
    """`bwref.instance_whiten`, which whitens each example by itself, with a scale and a shift.

    It removes an image's style, and is the same in training and at inference. The arguments, and
    the call's ``mask``, are as for `BatchWhitening`. ``kwargs`` takes that layer's initializers,
    regularizers and constraints for ``gamma`` and ``beta``.

    Example:
        >>> InstanceWhitening()(np.ones((2, 8, 8, 32), "float32")).shape == (2, 8, 8, 32)
        True
    """

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        *,
        method: str | None = None,
        group_size: int | None = 16,
        iterations: int = 5,
        **kwargs: Any,
    ) -> None:
        settings = {"axis": axis, "epsilon": epsilon, "method": method, "iterations": iterations}
        super().__init__({**settings, "group_size": group_size}, center, scale, **kwargs)

    def _warning(self, shape: Sequence[int | None]) -> str | None:
        return instance.warning(self._settings, shape)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        xp, *arrays = self._arguments(inputs, mask)
        return backend.tensor(instance.whiten(xp, self._settings, *arrays), self.compute_dtype)


@keras.saving.register_keras_serializable(package="bwkeras")
class GroupWhitening(PerExampleWhitening):
    """``GroupNormalization`` that also decorrelates the groups, as `bwref.group_whiten`.

    It does not depend on the batch, and is the same in training and at inference. ``groups``
    **counts** the groups, and whitening acts **between** them. Its default method is the paper's
    ``"itn"``. The other arguments are as for `InstanceWhitening`.

    Example:
        >>> GroupWhitening(8)(np.ones((2, 8, 8, 32), "float32")).shape == (2, 8, 8, 32)
        True
    """

    def __init__(
        self,
        groups: int = 32,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        *,
        method: str = "itn",
        iterations: int = 5,
        **kwargs: Any,
    ) -> None:
        settings = {"axis": axis, "epsilon": epsilon, "method": method, "iterations": iterations}
        super().__init__(settings, center, scale, **kwargs)
        self.groups = check_count("groups", groups, 1)

    def _warning(self, shape: Sequence[int | None]) -> str | None:
        return group.warning(self._settings, self.groups, shape)

    def call(self, inputs: Any, mask: Any = None) -> Any:
        xp, *arrays = self._arguments(inputs, mask)
        y = group.whiten(xp, self._settings, self.groups, *arrays)
        return backend.tensor(y, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "groups": self.groups}
