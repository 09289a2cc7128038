"""Spectrally normalized layers (Miyato et al., 2018), for the discriminators.

Keras's ``SpectralNormalization`` overwrites the kernel instead of dividing it in the forward pass.
So its gradient misses the norm's own derivative on TensorFlow and PyTorch, but not on JAX.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from bwkeras.models._parts import Tensor


@keras.saving.register_keras_serializable(package="bwkeras")
class SpectralLinear(keras.Layer):
    """A 2-D convolution of ``size``, or a dense layer, whose kernel is divided by its norm.

    The norm is estimated by a power iteration, which each training call takes one step further.
    """

    def __init__(
        self,
        units: int,
        size: int | None = None,
        strides: int = 1,
        *,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units, self.size, self.strides, self.use_bias = units, size, strides, use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)

    def build(self, input_shape: Sequence[Any]) -> None:
        shape = (*([self.size] * 2 if self.size else []), input_shape[-1], self.units)
        self.kernel = self.add_weight(shape, self.kernel_initializer, name="kernel", autocast=False)
        if self.use_bias:
            self.bias = self.add_weight((self.units,), "zeros", name="bias")
        start = keras.initializers.RandomNormal(seed=0)
        self.direction = self.add_weight(
            (self.units, 1), start, trainable=False, name="direction", autocast=False
        )

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        matrix = ops.reshape(kernel, (-1, self.units))
        fixed = ops.stop_gradient(matrix)
        left = _unit(ops.matmul(fixed, self.direction))
        right = _unit(ops.matmul(ops.transpose(fixed), left))
        if training and self.trainable:
            self.direction.assign(right)
        norm = ops.sum(left * ops.matmul(matrix, right))
        kernel = ops.cast(kernel / ops.maximum(norm, 1e-12), self.compute_dtype)
        if self.size:
            y = ops.conv(inputs, kernel, self.strides, "same", "channels_last")
        else:
            y = ops.matmul(inputs, kernel)
        return ops.add(y, self.bias) if self.use_bias else y

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Sequence[Any]:
        batch, *sides, _ = input_shape
        return (batch, *(side and -(-side // self.strides) for side in sides), self.units)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("units", "size", "strides", "use_bias")}
        start = keras.initializers.serialize(self.kernel_initializer)
        return {**super().get_config(), **own, "kernel_initializer": start}


def _unit(vector: Tensor) -> Tensor:
    return vector / ops.sqrt(ops.maximum(ops.sum(vector * vector), 1e-24))
