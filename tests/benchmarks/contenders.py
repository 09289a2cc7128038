"""The shapes and the layers that the benchmark compares, on the active Keras backend."""

import importlib
import math
from typing import NamedTuple

import keras
import numpy as np

from bwkeras.layers import BatchWhitening
from tests.benchmarks.baseline import PlainWhitening

engine = importlib.import_module(f"tests.benchmarks.on_{keras.backend.backend()}")


class Case(NamedTuple):
    shape: tuple
    group_size: int | None
    axis: int = -1

    def __str__(self):
        layout = "" if self.axis == -1 else ", channels first"
        return f"{'×'.join(map(str, self.shape))}{layout}, {self.group_size or 'full'}"

    @property
    def operations(self):
        """The floating-point operations of the five products."""
        features = self.shape[self.axis]
        size = self.group_size or features
        entries = features // size * size**2 + (features % size) ** 2
        return 5 * 2 * math.prod(self.shape) // features * entries

    def tensor(self, seed):
        values = np.random.default_rng(seed).standard_normal(self.shape, np.float32)
        return keras.ops.convert_to_tensor(values, keras.config.dtype_policy().compute_dtype)

    def layer(self, name):
        """``"BN"`` is Keras's own layer, ``"plain METHOD"`` the baseline, ``"METHOD"`` ours."""
        if name == "BN":
            layer = keras.layers.BatchNormalization(self.axis)
        else:
            plain, _, method = name.rpartition(" ")
            kind = PlainWhitening if plain else BatchWhitening
            layer = kind(self.axis, method=method, group_size=self.group_size)
        layer.build(self.shape)
        return layer

    def training(self, names, mode):
        """For each name, a function that runs its layer forward and backward."""
        x, dy = self.tensor(0), self.tensor(1)
        return {name: engine.training(self.layer(name), mode, x, dy) for name in names}


IMAGES = [Case(shape, size) for shape in [(64, 32, 32, 64), (64, 14, 14, 256)] for size in (16, 64)]
OTHERS = [
    Case((1024, 256), 16),
    Case((1024, 256), None),
    Case((256, 2048), 64),
    Case((64, 16, 16, 200), 64),
    Case((64, 64, 32, 32), 16, axis=1),
]
# Shapes that the layouts were not tuned on.
HELD_OUT = [
    Case((32, 56, 56, 32), 16),
    Case((48, 28, 28, 96), 32),
    Case((32, 28, 28, 128), 64),
    Case((128, 7, 7, 512), 16),
    Case((32, 14, 14, 1024), 64),
]
