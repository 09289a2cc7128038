"""The comparison that `bwkeras compare` runs when it is given no model. It needs no download."""

from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

DESCRIPTION = (
    "An MLP learns to remove noise from 8 × 8 patches of scikit-learn's two photographs (by "
    "danielbuechele\nand vultilion, CC BY 2.0). Other parts of them validate it. Each norm gets "
    "every learning rate.\nThis is a favourable case: the pixels are very correlated, and the "
    "schedule is short."
)
_SIDE, _STRIP, _NOISE = 8, 32, 0.1


def settings(epochs: int | None = None, batch_size: int | None = None) -> dict[str, Any]:
    """Arguments for `compare`."""
    epochs, batch_size = epochs or 4, batch_size or 512
    photos = np.concatenate(load_sample_images().images).astype(np.float32) / 255
    # Every fourth upright strip validates, so no pixel is in both parts.
    strips = np.split(photos, photos.shape[1] // _STRIP, axis=1)
    training = _noisy_patches([s for i, s in enumerate(strips) if i % 4], 2048)
    validation = _noisy_patches(strips[::4], 1024)

    keras.utils.set_random_seed(0)
    size, stack = training[0].shape[1], []
    for _ in range(2):
        dense = keras.layers.Dense(128, use_bias=False)
        stack += [dense, keras.layers.BatchNormalization(momentum=0.9), keras.layers.ReLU()]
    layers = [keras.Input((size,)), *stack, keras.layers.Dense(size)]
    model = keras.Sequential(layers, name="denoiser")
    steps = epochs * -(-len(training[0]) // batch_size)
    rate = keras.optimizers.schedules.CosineDecay(1e-2, steps)
    model.compile(
        keras.optimizers.Adam(rate), "mse", metrics=[keras.metrics.RootMeanSquaredError("rmse")]
    )
    return {
        "model": model,
        "data": training,
        "validation_data": validation,
        "epochs": epochs,
        "batch_size": batch_size,
        "seeds": 2,
    }


def _noisy_patches(strips: list[Any], each: int) -> tuple[Any, Any]:
    patches = [
        extract_patches_2d(s, (_SIDE, _SIDE), max_patches=each, random_state=0) for s in strips
    ]
    clean = np.concatenate(patches).reshape(each * len(strips), -1) - 0.5
    noise = np.random.default_rng(len(strips)).standard_normal(clean.shape, np.float32)
    return clean + _NOISE * noise, clean
