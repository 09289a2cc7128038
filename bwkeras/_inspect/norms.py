"""Keras's batch norm and ours, as the tools see them. Nothing else looks inside our layers."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bwkeras._backends import backend, keras_private, statistics_dtype
from bwkeras._inspect.layers import find, require_usable, to_numpy
from bwkeras.layers import BatchWhitening, SwitchableWhitening, Whitening
from bwkeras.layers._fitted import FittedLayer
from bwkeras.layers._per_example import PerExampleWhitening
from bwref import Moments
from bwref.internal import Array, Form, Namespace, Settings, listing, namespace_of, step, views


class KerasNorm(views.NormView):
    def __init__(self, layer: Any) -> None:
        kind: views.Kind
        if isinstance(layer, BatchWhitening):
            kind, settings, second_moments = "whitening", layer._settings, layer._moving_matrix
        elif isinstance(layer, SwitchableWhitening):
            kind, settings, second_moments = "switchable", layer._settings, layer.moving_covariance
        else:
            kind, second_moments = "standard", layer.moving_variance
            settings = Settings(method="bn", axis=layer.axis, epsilon=layer.epsilon)
        steering = None if kind == "standard" else layer.moving_steering
        variables = views.NormVariables(
            layer.gamma, layer.beta, layer.moving_mean, second_moments, steering
        )
        super().__init__(layer, kind, settings, variables)

    def to_numpy(self, tensor: Any) -> views.Values:
        return to_numpy(tensor)

    def write(self, variable: Any, values: views.Values) -> None:
        variable.assign(values)

    def on_device(self, values: Any) -> tuple[Namespace, Array]:
        tensor = backend.tensor(values, statistics_dtype(self.layer))
        return namespace_of(tensor), tensor

    def measure(self, inputs: Any, mask: Any) -> Moments:
        xp, x = self.on_device(inputs)
        mask = None if mask is None else backend.tensor(mask, "bool")
        return Moments(*map(self.read, step.measure(xp, self.settings, xp.stop_gradient(x), mask)))

    def stored_variables(self) -> list[Any]:
        return list(self.layer.non_trainable_weights)

    def store(self, moments: Moments, batches: int = 0, samples: float | None = None) -> None:
        super().store(moments, batches, samples)
        if getattr(layer := self.layer, "renorm", False):
            layer.renorm_mean.assign(moments.mean)
            for deviation in (layer.moving_stddev, layer.renorm_stddev):
                deviation.assign(np.sqrt(moments.covariance[:, 0, 0] + layer.epsilon))


def norms_of(
    model: keras.Model, *, switchable: bool = False, required: bool = True
) -> dict[str, Any]:
    """The norm layers of a built model, which must have some if they are ``required``."""
    require_usable(model)
    kinds = (keras.layers.BatchNormalization, BatchWhitening)
    found = find(model, (*kinds, SwitchableWhitening) if switchable else kinds)
    if found or not required:
        return found
    message = f"The model {model.name!r} has no BatchNormalization or BatchWhitening layer"
    if others := find(model, PerExampleWhitening):
        message += f", and {listing(others)} go by each example's own statistics"
    raise ValueError(message)


def fitted_map(layer: Whitening) -> tuple[Form, Sequence[views.Values]]:
    """An adapted `Whitening` layer's form, and the arrays that `Form.apply` takes."""
    layer._require_adapted()
    return layer._form, [to_numpy(weight).astype(np.float64) for weight in layer._statistics]


def white_rows(layer: FittedLayer, x: Any, y: Any) -> tuple[Any, bool]:
    """The rows of a fitted layer's output that should be white, and whether they are centred."""
    shape, y = tuple(x.shape), to_numpy(keras.ops.cast(y, "float32"))
    rows, centers = layer._white_rows(shape, y)
    mask = keras_private.mask_of(x)
    if mask is not None and tuple(mask.shape) == y.shape[: len(mask.shape)]:
        kept = np.broadcast_to(to_numpy(mask).T, y.shape[::-1]).T  # A mask covers the first axes.
        rows = rows[layer._white_rows(shape, kept)[0].all(axis=1)]
    return rows, centers
