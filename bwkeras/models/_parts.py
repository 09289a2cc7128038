"""What the networks share: their first layers, and layers with seeded initial weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from bwref.internal import refuse

NormFactory = Callable[[], keras.Layer]
"""Returns a new normalization layer on each call."""

Tensor = Any

CHANNELS_LAST = {"data_format": "channels_last"}
"""The networks have their channels last, whatever Keras's global setting is."""


class Parts:
    """Makes layers whose initial weights depend only on the seed and on their order."""

    def __init__(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)

    def dense(self, fan_in: int, units: int, **arguments: Any) -> layers.Dense:
        """Kernel and bias start uniform in ±1/√fan_in, as PyTorch's do."""
        bound = 1 / math.sqrt(fan_in)
        kernel, bias = (
            keras.initializers.RandomUniform(-bound, bound, seed=int(seed))
            for seed in self._rng.integers(2**30, size=2)
        )
        return layers.Dense(units, kernel_initializer=kernel, bias_initializer=bias, **arguments)

    def convolve(self, x: Tensor, filters: int, size: int, strides: int = 1) -> Tensor:
        """A convolution to go before a norm: no bias, and He's initial scale by fan-out."""
        padding = "same"
        if strides > 1 and size > 1:  # "same" would then pad one side more than the other.
            x, padding = layers.ZeroPadding2D(size // 2, **CHANNELS_LAST)(x), "valid"
        start = keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal", self._seed())
        settings = {"use_bias": False, "kernel_initializer": start, **CHANNELS_LAST}
        return layers.Conv2D(filters, size, strides, padding, **settings)(x)

    def glorot(self) -> keras.Initializer:
        return keras.initializers.GlorotUniform(self._seed())

    def logits(self, fan_in: int, num_classes: int) -> layers.Dense:
        # Under mixed precision too, a loss needs the logits in full precision.
        dtype = keras.config.dtype_policy().variable_dtype
        return self.dense(fan_in, num_classes, dtype=dtype)

    def _seed(self) -> int:
        return int(self._rng.integers(2**30))


def image_input(shape: Sequence[int], preprocessing: keras.Layer | None) -> tuple[Tensor, Tensor]:
    """The model's input, and the same images after preprocessing, with a channel axis."""
    if len(shape) not in (2, 3):
        raise refuse("input_shape", shape, "(height, width) or (height, width, channels)")
    x = inputs = keras.Input(tuple(shape))
    if preprocessing is not None:
        x = preprocessing(x)
    return inputs, layers.Reshape((*shape, 1))(x) if len(shape) == 2 else x
