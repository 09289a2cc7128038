"""Running a layer forward and backward on the active backend, with NumPy on both ends."""

import contextlib
import importlib
from typing import NamedTuple

import keras
import numpy as np
import pytest

BACKEND = keras.backend.backend()
OLD_KERAS = int(keras.__version__.split(".")[1]) < 16
native = importlib.import_module(f"tests.support.on_{BACKEND}")
MODES = native.MODES
float64 = getattr(native, "float64", contextlib.nullcontext)
"""A scope in which the backend has float64."""


def in_every_mode(names, cases, traced=None, *, deal=False, quick=0):
    """Parametrize by ``names`` and the mode: all ``cases`` eagerly, and ``traced`` in the others.

    A trace takes seconds, so choose those that between them reach all that tracing can change.
    With ``deal``, TensorFlow's two traced modes take them in turns. The quick tier has the first
    ``quick`` of them.
    """
    cases, modes = list(cases), [mode for mode in MODES if mode != "eager"]
    parameters = [(*case, "eager") for case in cases if "eager" in MODES]
    for index, case in enumerate(cases if traced is None else traced):
        chosen = [modes[index % len(modes)]] if deal and modes else modes
        marks = () if index < quick else pytest.mark.slow
        parameters += [pytest.param(*case, mode, marks=marks) for mode in chosen]
    return pytest.mark.parametrize(f"{names}, mode", parameters, ids=str)


class Step(NamedTuple):
    y: np.ndarray
    dx: np.ndarray
    d_weights: list


def to_numpy(tensor):
    return keras.ops.convert_to_numpy(tensor)


def stepper(layer, mode=MODES[-1], *, training=True, shape=None):
    """A function of (x, dy, mask) that is traced once, for ``shape`` where the backend can."""
    step = native.stepper(layer, mode, training, shape)

    def run(x, dy=None, mask=None):
        x = np.asarray(x, layer.compute_dtype)
        if not layer.built:
            layer.build(x.shape)
        dy = np.random.default_rng(2).normal(size=x.shape) if dy is None else dy
        y, (dx, *d_weights) = step(x, np.asarray(dy, layer.variable_dtype), mask)
        return Step(to_numpy(y), to_numpy(dx), [to_numpy(g) for g in d_weights])

    return run


def run(layer, x, dy=None, mode=MODES[-1], *, training=True, mask=None, shape=None):
    return stepper(layer, mode, training=training, shape=shape)(x, dy, mask)


def statistics(layer):
    return [layer.moving_mean.numpy(), getattr(layer, f"moving_{layer.estimate}").numpy()]


def randomize(layer, shape, rng):
    """Build the layer with a recovery that is far from the identity, and return it."""
    layer.build(shape)
    values = {}
    for weight in layer.trainable_weights:
        values[weight.name] = rng.normal(size=weight.shape).astype(weight.dtype)
        weight.assign(values[weight.name])
    return values
