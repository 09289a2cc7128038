"""Stock Keras layers for a `PatchWhitening`, alone or with the convolution after it."""

from typing import Any

import keras
import numpy as np
from keras import layers

from bwkeras._backends import statistics_dtype
from bwkeras._inspect.layers import to_numpy
from bwkeras._surgery.pointwise import MISPLACES_BIASES, finished
from bwkeras.layers import PatchWhitening
from bwref.internal import Convolution


def can_merge(layer: Any, follower: Any) -> bool:
    """Whether these are a `PatchWhitening` and a convolution that together are one convolution."""
    return (
        isinstance(layer, PatchWhitening)
        and type(follower) is layers.Conv2D
        and (follower.padding == "valid" or follower.kernel_size == (1, 1))
        and (layer.padding == "valid" or follower.kernel_size == follower.strides == (1, 1))
        and follower.groups == 1
        and follower.data_format == layer.data_format
        and not (follower.quantization_mode or _must_move_channels(layer))
    )


def convolution(layer: PatchWhitening, name: str, follower: Any = None) -> list[keras.Layer]:
    """A few layers in a row, in float32 at least. The last has this name."""
    (center, kernel, bias, count), dtype = layer.get_weights(), statistics_dtype(layer)
    if not count:
        raise ValueError(f"The layer {layer.name!r} has no statistics yet. Call `adapt(data)`.")
    whole = Convolution(kernel, bias, layer.strides)
    if follower:
        bias = to_numpy(follower.bias) if follower.use_bias else np.zeros(follower.filters)
        second = Convolution(to_numpy(follower.kernel), bias, follower.strides)
        whole = whole.then(second, follower.dilation_rate)

    data_format = "channels_last" if _must_move_channels(layer) else layer.data_format
    axis = 1 if data_format == "channels_first" else 3
    stock = layers.Conv2D(
        len(whole.bias),
        whole.kernel.shape[:2],
        whole.strides,
        layer.padding,
        data_format=data_format,
        activation=follower.activation if follower else None,
        kernel_initializer="zeros",  # JAX is slow to draw random ones.
        trainable=False,
        dtype=dtype,
    )
    stock.build([len(center) if each == axis else None for each in range(4)])
    stock.set_weights([whole.kernel, whole.bias])
    chain = [layers.Normalization(axis, center, np.ones_like(center), dtype=dtype), stock]
    if _must_move_channels(layer):
        there, back = (layers.Permute(order, dtype=dtype) for order in ((2, 3, 1), (3, 1, 2)))
        chain = [there, *chain, back]
    return finished(chain, follower or layer, name)


def _must_move_channels(layer: PatchWhitening) -> bool:
    return MISPLACES_BIASES and layer.data_format == "channels_first"
