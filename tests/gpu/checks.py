"""Every layer's values and gradients against the float64 oracle, in each precision."""

import os
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from unittest import mock

import keras
import numpy as np
import scipy.linalg

from bwkeras import layers
from bwref import reference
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


def _distance(actual, right):
    return float(np.linalg.norm(actual - right) / np.linalg.norm(right))


def _batch_and_upstream():
    rng = np.random.default_rng(0)
    mixing = np.eye(SHAPE[-1]) + rng.normal(0, 0.08, SHAPE[-1:] * 2)
    return rng.normal(size=SHAPE) @ mixing + 1, rng.normal(size=SHAPE)


def errors(make, policy, mode=MODE):
    """Those of the output, and the worst of the gradients', as shares of their norms."""
    rng, dtype = np.random.default_rng(1), keras.DTypePolicy(policy).compute_dtype
    values = _batch_and_upstream()
    tensors = [keras.ops.cast(keras.ops.convert_to_tensor(np.float32(x)), dtype) for x in values]
    x, dy = map(_numpy, tensors)
    layer, expected = make(np.float32(x), policy)
    if not layer.built:
        layer.build(SHAPE)
    y, gradients, *_ = engine.training(layer, mode, *tensors)()
    dx, *d_weights = map(_numpy, [gradients[1], *gradients[0]] if BACKEND == "jax" else gradients)

    found, right = [], expected(x)
    for direction in rng.normal(size=(2, *SHAPE)):
        slope = oracle.directional_derivative(lambda x: np.sum(dy * expected(x)), x, direction)
        found.append(abs(np.sum(dx * direction) - slope) / np.linalg.norm(dx))
    # The scale starts at 1 and the shift at 0, so their gradients are these sums.
    sums = {"gamma": np.sum(dy * right, (0, 1, 2)), "beta": np.sum(dy, (0, 1, 2))}
    for weight, gradient in zip(layer.trainable_weights, d_weights, strict=True):
        if weight.name in sums and gradient.ndim == 1:
            found.append(_distance(gradient, sums[weight.name]))
    return _distance(_numpy(y), right), float(np.max(found))


def _paper(x):
    """The default layer in groups of 16 as the reference, the batch for it, and its state after."""
    paper = reference.BatchWhitening("itn-cor", group_size=16, shrinkage="auto", weight=0.5)
    batch = x.reshape(-1, x.shape[-1]).T
    return paper, batch, paper(batch, reference.initial_population(batch), training=True)


def errors_at_inference(policy, mode=MODE):
    """Those of `predict` after one step of `fit`, and of the moving statistics."""
    layer = layers.BatchWhitening(momentum=0.5, group_size=16, dtype=policy)
    model = keras.Sequential([keras.Input(SHAPE[1:]), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=mode in ("xla", "jax"))
    model.train_on_batch(x := np.float32(_batch_and_upstream()[0]), x)
    paper, batch, (_, population) = _paper(np.float64(x))
    expected = paper(batch, population, training=False)[0].T.reshape(SHAPE)
    covariance = scipy.linalg.block_diag(*_numpy(layer.moving_covariance))
    of_state = (
        _distance(_numpy(layer.moving_mean), population.mu[:, 0]),
        _distance(covariance, population.Sigma),
    )
    return _distance(np.float64(model.predict_on_batch(x)), expected), float(np.max(of_state))


def errors_of_the_module(policy):
    """PyTorch's own, under autocast: the worst output of training and inference, and dx."""
    import torch

    from bwref.torch import BatchWhitening

    device = "cuda" if engine.GPU else "cpu"
    dtype = getattr(torch, keras.DTypePolicy(policy).compute_dtype)
    module = BatchWhitening(SHAPE[-1], 1e-3, 0.5, group_size=16, device=device)
    x, dy = (torch.tensor(each).to(device, dtype) for each in _batch_and_upstream())
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        y = module(x.requires_grad_().movedim(-1, 1)).movedim(1, -1)
        [dx] = torch.autograd.grad(y, x, dy)
        inferred = module.eval()(x.movedim(-1, 1)).movedim(1, -1)
    x, dy, y, dx, inferred = (
        each.double().numpy(force=True).reshape(-1, SHAPE[-1]) for each in (x, dy, y, dx, inferred)
    )
    paper, batch, (expected, population) = _paper(x)
    of_outputs = _distance(y.T, expected), _distance(inferred.T, paper(batch, population, False)[0])
    return float(np.max(of_outputs)), _distance(dx.T, paper.backward(batch, dy.T))


def in_one_line(error):
    return " ".join(repr(error).split())[:300]


def row(label, errors_in, precision, kernels=""):
    """``errors_in(policy)`` gives two errors."""
    policy, allowed = PRECISIONS[precision]
    label = f"{label}, {kernels}" if kernels else label
    try:
        with (
            products(tf32=precision != "float32"),
            mock.patch.dict(os.environ, BWREF_KERNELS=kernels),
        ):
            found = errors_in(policy)
    except Exception as error:  # One layer's crash must not hide the others.
        return [label, precision, "", "", allowed, in_one_line(error)]
    return [label, precision, *found, allowed, "passed" if np.max(found) <= allowed else "FAILED"]


def has_triton():
    return BACKEND == "torch" and bool(engine.GPU and find_spec("triton"))


def cases():
    """Each label with its function for `row`, the default layer's first."""
    (default, make), *others = LAYERS.items()
    inference = "inference, and the statistics in place of gradients"
    found = {default: partial(errors, make), inference: errors_at_inference}
    if BACKEND == "tensorflow":  # Keras leaves out XLA under any strategy, and for determinism.
        found |= {f"{x}, without XLA": partial(each, mode="graph") for x, each in found.items()}
        others += [(f"{name}, without XLA", make, "graph") for name, make in others]
    if BACKEND == "torch":
        found["bwref.torch"] = errors_of_the_module
    rest = {
        name: lambda policy, make=make, mode=mode: errors(make, policy, *mode)
        for name, make, *mode in others
    }
    return found, rest


def rows(*, tiny):
    of_default, others = cases()
    for label, errors_in in (of_default | others).items():
        for precision in PRECISIONS:
            # Without a GPU, only eager PyTorch is quick enough for them all.
            if not tiny or BACKEND == "torch" or (label in of_default and precision == "bfloat16"):
                yield row(label, errors_in, precision)
            if label in of_default and has_triton():
                yield row(label, errors_in, precision, "triton")
