"""The layers that whiten each example by statistics of its own."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras

from bwkeras._backends import backend
from bwkeras.layers import _exporting
from bwkeras.layers._norm import WhiteningNorm
from bwref.internal import (
    Namespace,
    check_axis,
    check_count,
    group,
    instance,
    namespace_of,
    published_as,
    refuse,
)


class PerExampleWhitening(WhiteningNorm):
    """What the family shares: its weights, and how it reads a batch."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        features = check_axis(self.axis, input_shape)
        if self.axis % len(input_shape) == 0:
            raise refuse(
                "axis", self.axis, "another axis than the first, which counts the examples"
            )
        if message := self._warning(input_shape):
            warnings.warn(f"{message} (Layer {self.name!r})", stacklevel=1)
        self._add_recovery(input_shape, features)

    def _warning(self, shape: Sequence[int | None]) -> str | None:
        raise NotImplementedError

    def _arguments(self, inputs: Any, mask: Any) -> tuple[Namespace, Any, Any, Any, Any]:
        """The namespace, x, the scale, the shift and the mask, as the core takes them."""
        inputs, mask = self._checked(inputs, mask)
        x, gamma, beta = map(self._read, (inputs, self.gamma, self.beta))
        xp = namespace_of(x)
        # Under TF32 the small matrices are in float64, which the formats of an export lack.
        xp = xp.without_tf32() if xp.tf32 and _exporting.is_exporting() else xp
        return xp, x, gamma, beta, mask

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape


@published_as("bwkeras.layers.per_example")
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


@published_as("bwkeras.layers.per_example")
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
