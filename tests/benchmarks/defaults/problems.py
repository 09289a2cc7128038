"""Data and networks. A network is a function from a kind of norm to an uncompiled model."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
from keras import layers
from sklearn import datasets


class Problem(NamedTuple):
    network: Callable
    train: tuple
    validation: tuple

    @property
    def is_regression(self):
        return self.train[1].dtype.kind == "f"


def _split(network, x, y, count):
    """The first ``count`` examples train. A regression's target gets a variance of 1."""
    x = x.astype(np.float32)
    if y.dtype.kind == "f":
        y = ((y - y.mean()) / y.std()).astype(np.float32).reshape(len(y), -1)
    return Problem(network, (x[:count], y[:count]), (x[count:], y[count:]))


def _mlp(shape, outputs, norm, dropout=0.0):
    stack = [keras.Input(shape), layers.Flatten()]
    for _ in range(2):
        stack += [layers.Dense(128, use_bias=False), norm(), layers.ReLU()]
        stack += [layers.Dropout(dropout)] if dropout else []
    return keras.Sequential([*stack, layers.Dense(outputs)])


def _cnn(shape, norm):
    stack = [keras.Input(shape)]
    for width, stride in ((16, 2), (16, 1), (32, 2), (32, 1), (64, 2), (64, 1)):
        stack += [layers.Conv2D(width, 3, stride, "same", use_bias=False), norm(), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10)])


def _conv1d(length, outputs, norm):
    stack = [keras.Input((length, 1))]
    for _ in range(3):
        stack += [layers.Conv1D(64, 3, padding="same"), norm(), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling1D(), layers.Dense(outputs)])


# The two rules were designed on these.


def images(data, kind="CNN", dropout=0.0):
    """12,800 training images and 5,000 test images of ``data``, from 0 to 1."""
    rng = np.random.default_rng(0)
    chosen = [
        (part, rng.permutation(len(part.y))[:count])
        for part, count in ((data.train, 12_800), (data.test, 5000))
    ]
    x = np.concatenate([part.x[rows] for part, rows in chosen]) / np.float32(255)
    y, shape = np.concatenate([part.y[rows] for part, rows in chosen]), x.shape[1:]
    networks = {
        "CNN": partial(_cnn, shape),
        "MLP": partial(_mlp, shape, 10, dropout=dropout),
    }
    return _split(networks[kind], x, y, len(chosen[0][1]))


def shaded(problem, batch_size, run):
    """Badly shuffled: ``run`` bright batches, then as many dark ones, and so on."""

    def shade(x, length):
        return (
            x * np.where(np.arange(len(x)) // length % 2, 0.4, 1).astype("f")[:, None, None, None]
        )

    (x, y), (x_test, y_test) = problem.train, problem.validation
    return problem._replace(
        train=(shade(x, run * batch_size), y), validation=(shade(x_test, 1), y_test)
    )


def ending_in_one_class(problem, batch_size):
    x, y = problem.train
    last = np.flatnonzero(y == 0)[:batch_size]
    order = np.concatenate([np.setdiff1d(np.arange(len(y)), last), last])
    return problem._replace(train=(x[order], y[order]))


def waves():
    """Noisy sine waves of two frequencies."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1408)
    x = np.sin(np.arange(100) * (0.3 + 0.05 * y[:, None])) + 0.5 * rng.normal(size=(1408, 100))
    return _split(partial(_conv1d, 100, 2), x[..., None], y, 384)


def linear():
    """The norm on 64 independent features, and then one dense layer."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_192, 64))

    def network(norm):
        return keras.Sequential([keras.Input((64,)), norm(), layers.Dense(1)])

    return _split(network, x, x @ rng.normal(size=64), 8192)


def curved(dropout=0.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_192, 64))
    y = np.tanh(x @ rng.normal(size=(64, 4)) / 8).sum(1)
    return _split(partial(_mlp, (64,), 1, dropout=dropout), x, y, 8192)


def denoising():
    """A CNN that removes noise from patches of scikit-learn's two photographs."""
    rng, photos = np.random.default_rng(0), np.stack(datasets.load_sample_images().images) / 255
    patches = photos[:, :416].reshape(2, 26, 16, 40, 16, 3).swapaxes(2, 3).reshape(-1, 16, 16, 3)
    clean = rng.permutation(patches)

    def network(norm):
        stack = [keras.Input((16, 16, 3))]
        for _ in range(2):
            stack += [layers.Conv2D(32, 3, padding="same", use_bias=False), norm(), layers.ReLU()]
        return keras.Sequential([*stack, layers.Conv2D(3, 3, padding="same"), layers.Flatten()])

    return _split(network, clean + 0.1 * rng.normal(size=clean.shape), clean, 1600)


# These had no part in the design.


def digits(kind="MLP", dropout=0.0):
    """scikit-learn's handwritten digits, from 0 to 16."""
    x, y = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    network = (
        partial(_mlp, (8, 8, 1), 10, dropout=dropout) if kind == "MLP" else partial(_cnn, (8, 8, 1))
    )
    return _split(network, x[order].reshape(-1, 8, 8, 1), y[order], 1000)


def friedman():
    """Friedman's first regression problem, with each feature in a unit of its own."""
    x, y = datasets.make_friedman1(6000, noise=1, random_state=0)
    return _split(partial(_mlp, (10,), 1), x * np.geomspace(0.3, 3, 10), y, 4000)


def decay():
    """How fast a noisy oscillation dies down."""
    rng, time = np.random.default_rng(0), np.arange(48)
    rate, phase = rng.uniform(0, 0.1, (3000, 1)), rng.uniform(0, 7, (3000, 1))
    x = np.exp(-rate * time) * np.sin(0.8 * time + phase) + 0.1 * rng.normal(size=(3000, 48))
    return _split(partial(_conv1d, 48, 1), x[..., None], rate, 2000)
