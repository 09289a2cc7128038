"""Uout, a dropout that hardly shifts the variance."""

from collections.abc import Sequence
from typing import Any

import keras

from bwkeras.layers import _inputs
from bwref.internal import check_number, published_as


@published_as("bwkeras.layers.uout")
@keras.saving.register_keras_serializable(package="bwkeras")
class Uout(keras.layers.Layer):
    """In training, multiplies each entry by ``1 + r``, with r uniform in (−β, β).

    It regularizes as dropout does, but may stand before a norm: with β = 0.1 it changes the
    variance of centred input by 0.3%. See `bwref.uout_shift`. It takes and keeps any shape.

    Args:
        beta: β, from 0 to 1.
        seed: Fixes the noise.
        **kwargs: The arguments of every layer, such as ``name`` and ``dtype``.

    Example:
        >>> y = keras.ops.convert_to_numpy(Uout(0.1)(keras.ops.ones((100, 4)), training=True))
        >>> bool(0.9 <= y.min() < y.max() <= 1.1)
        True

    Reference:
        Li et al., "Understanding the Disharmony between Dropout and Batch Normalization by
        Variance Shift", CVPR 2019.
    """

    def __init__(self, beta: float = 0.1, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.beta = check_number("beta", beta, "a number from 0 to 1", most=1)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.supports_masking = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not (training and self.beta):
            return inputs
        if _inputs.is_ragged(inputs):
            return _inputs.map_ragged(self._disturbed, inputs)
        return self._disturbed(inputs)

    def _disturbed(self, inputs: Any) -> Any:
        inputs = keras.ops.cast(inputs, self.compute_dtype)
        # Drawn in half precision, the noise would be coarse and its mean below zero.
        noise = keras.random.uniform(
            keras.ops.shape(inputs), -self.beta, self.beta, "float32", self.seed_generator
        )
        return inputs + inputs * keras.ops.cast(noise, self.compute_dtype)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "beta": self.beta, "seed": self.seed}
