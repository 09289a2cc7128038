"""Every layer's values and gradients against the float64 oracle, in each precision."""

import os
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from unittest import mock

import keras
import numpy as np

from bwkeras import layers
from tests.benchmarks.contenders import engine
from tests.support import family, fitted_oracle, oracle

BACKEND = keras.backend.backend()
MODE = {"tensorflow": "xla"}.get(BACKEND, BACKEND)  # as Keras chooses on a GPU
SHAPE = (16, 8, 8, 32)
# Each precision's policy, and the error allowed as a share of the norm: some roundings of it.
PRECISIONS = {
    "float32": ("float32", 2e-4),
    "TF32": ("float32", 1e-2),
    "bfloat16": ("mixed_bfloat16", 4e-2),
    "float16": ("mixed_float16", 1e-2),
}


def _batch_whitening(method):
    def make(x, policy):
        settings = {"method": method, "group_size": 16, "epsilon": 1e-3}
        return layers.BatchWhitening(**settings, dtype=policy), partial(oracle.layer, **settings)

    return make


def _of_family(kind, expected, **settings):
    return lambda x, policy: (
        kind(epsilon=1e-5, **settings, dtype=policy),
        partial(expected, **settings),
    )


def _fitted(x, policy):
    (layer := layers.Whitening(method="zca", epsilon=1e-3, dtype=policy)).adapt(x)
    rows = np.float64(x).reshape(-1, x.shape[-1])
    matrix = oracle.whitening_matrix(oracle.covariance_of(rows) + 1e-3 * np.eye(x.shape[-1]), "zca")
    return layer, lambda x: (x - rows.mean(0)) @ matrix.T


def _patches(x, policy):
    """On a few channels and with padding, so that the output has the input's shape."""

    def images(x, ops):
        return ops.pad(x[..., : SHAPE[-1] // 4], [(0, 0), (0, 1), (0, 1), (0, 0)])

    class Padded(keras.Layer):
        def call(self, x):
            return self.patches(images(x, keras.ops))

    layer, fitted = Padded(dtype=policy), images(x, np)
    layer.patches = layers.PatchWhitening(2, shrinkage=1e-3, dtype=policy)
    layer.patches.adapt(fitted)
    layer.patches.build(fitted.shape)
    return layer, lambda x: fitted_oracle.whiten_patches(fitted, images(x, np), 2, shrinkage=1e-3)


def _conditional(x, policy):
    labels = np.arange(len(x)) % 3

    class Labelled(keras.Layer):
        def call(self, x):
            return self.coloring([x, keras.ops.convert_to_tensor(labels)])

    layer = Labelled(dtype=policy)
    layer.coloring = layers.ConditionalColoring(3, dtype=policy)
    layer.coloring.build([x.shape, labels.shape])
    own = np.random.default_rng(3).normal(0, 0.2, layer.coloring.class_gamma.shape)
    layer.coloring.class_gamma.assign(own)
    return layer, lambda x: x + np.einsum("nij,nhwj->nhwi", own[labels], x)


# Each gives a layer in a dtype policy, and its oracle.
LAYERS = {
    **{f"BatchWhitening, {x}": _batch_whitening(x) for x in ("itn-cor", "zca", "cholesky")},
    "InstanceWhitening": _of_family(layers.InstanceWhitening, family.instance, group_size=16),
    "GroupWhitening": _of_family(layers.GroupWhitening, family.group, groups=8),
    "SwitchableWhitening": _of_family(layers.SwitchableWhitening, family.switchable, group_size=16),
    "Whitening": _fitted,
    "PatchWhitening": _patches,
    "ConditionalColoring": _conditional,
}


@contextmanager
def products(*, tf32):
    """Allow or forbid TF32, for the rest of the process where the framework has no scope."""
    if BACKEND == "jax":
        import jax

        with jax.default_matmul_precision("default" if tf32 else "highest"):
            yield
        return
    if BACKEND == "torch":
        import torch

        torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    else:
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(tf32)
    yield


def _numpy(x):
    return keras.ops.convert_to_numpy(keras.ops.cast(x, "float32")).astype("float64")


def errors(make, policy):
    """Those of the output, and the worst of the gradients', as shares of their norms."""
    rng, dtype = np.random.default_rng(0), keras.DTypePolicy(policy).compute_dtype
    mixing = np.eye(SHAPE[-1]) + rng.normal(0, 0.08, SHAPE[-1:] * 2)
    values = (rng.normal(size=SHAPE) @ mixing + 1, rng.normal(size=SHAPE))
    tensors = [keras.ops.cast(keras.ops.convert_to_tensor(np.float32(x)), dtype) for x in values]
    x, dy = map(_numpy, tensors)
    layer, expected = make(np.float32(x), policy)
    if not layer.built:
        layer.build(SHAPE)
    y, gradients, *_ = engine.training(layer, MODE, *tensors)()
    dx, *d_weights = map(_numpy, [gradients[1], *gradients[0]] if BACKEND == "jax" else gradients)

    def distance(actual, right):
        return float(np.linalg.norm(actual - right) / np.linalg.norm(right))

    found, right = [], expected(x)
    for direction in rng.normal(size=(2, *SHAPE)):
        slope = oracle.directional_derivative(lambda x: np.sum(dy * expected(x)), x, direction)
        found.append(abs(np.sum(dx * direction) - slope) / np.linalg.norm(dx))
    # The scale starts at 1 and the shift at 0, so their gradients are these sums.
    sums = {"gamma": np.sum(dy * right, (0, 1, 2)), "beta": np.sum(dy, (0, 1, 2))}
    for weight, gradient in zip(layer.trainable_weights, d_weights, strict=True):
        if weight.name in sums and gradient.ndim == 1:
            found.append(distance(gradient, sums[weight.name]))
    return distance(_numpy(y), right), float(np.max(found))


def row(name, precision, kernels=""):
    policy, allowed = PRECISIONS[precision]
    label = f"{name}, {kernels}" if kernels else name
    try:
        with (
            products(tf32=precision != "float32"),
            mock.patch.dict(os.environ, BWREF_KERNELS=kernels),
        ):
            found = errors(LAYERS[name], policy)
    except Exception as error:  # One layer's crash must not hide the others.
        return [label, precision, "", "", allowed, " ".join(repr(error).split())[:300]]
    return [label, precision, *found, allowed, "passed" if np.max(found) <= allowed else "FAILED"]


def has_triton():
    return BACKEND == "torch" and bool(engine.GPU and find_spec("triton"))


def rows(*, tiny):
    default, *_ = LAYERS
    for name in LAYERS:
        for precision in PRECISIONS:
            # Without a GPU, only eager PyTorch is quick enough for them all.
            if not tiny or BACKEND == "torch" or (name, precision) == (default, "bfloat16"):
                yield row(name, precision)
            if name == default and has_triton():
                yield row(name, precision, "triton")
