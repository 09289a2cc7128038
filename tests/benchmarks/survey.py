"""Every layer, module and function, on a small and a large input that nothing was tuned to.

Each stands beside the framework's nearest layer, or beside a few plain lines of NumPy. This finds
the worst gap. The other suites look closer.
"""

from functools import partial

import keras
import numpy as np
from keras import layers as stock

import bwref
from bwkeras import layers as ours
from tests.benchmarks.contenders import Case, engine
from tests.benchmarks.timing import medians, table

MAPS = [(12, 7, 9, 40), (48, 19, 23, 96)]
ROWS = [(64, 8), (30_000, 150)]
HEADER = ["what", "input", "the other, ms", "ratio"]


def _row(name, shape, own, other, seconds):
    times = medians({"own": own, "other": other}, seconds)
    return [name, "×".join(map(str, shape)), 1e3 * times["other"], times["own"] / times["other"]]


class Conditioned(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.coloring = ours.ConditionalColoring(10)

    def call(self, x, training=False):
        return self.coloring([x, keras.ops.arange(x.shape[0]) % 10])


def _keras_pairs(x):
    """By name, a layer of ours and the nearest of Keras's."""
    width, norm = x.shape[-1], stock.BatchNormalization
    patches, fitted = ours.PatchWhitening(2), ours.Whitening()
    for layer in (patches, fitted):
        layer.adapt(keras.ops.convert_to_numpy(x))
    return {
        "BatchWhitening": (ours.BatchWhitening(), norm()),
        **{name: (ours.BatchWhitening(method=name), norm()) for name in ("zca", "cholesky")},
        "coloring": (ours.BatchWhitening(recovery="coloring"), norm()),
        "InstanceWhitening": (ours.InstanceWhitening(), stock.GroupNormalization(-1)),
        "GroupWhitening": (ours.GroupWhitening(8), stock.GroupNormalization(8)),
        "SwitchableWhitening": (ours.SwitchableWhitening(), stock.GroupNormalization(-1)),
        "ConditionalColoring": (Conditioned(), stock.Dense(width)),
        "Uout": (ours.Uout(), stock.Dropout(0.1)),
        "Whitening": (fitted, stock.Dense(width)),
        "PatchWhitening": (patches, stock.Conv2D(4 * width, 2)),
    }


def every_layer(mode, seconds):
    def rows():
        for shape in MAPS:
            x = Case(shape, None).tensor(0)
            for name, pair in _keras_pairs(x).items():
                dy = [keras.ops.ones_like(layer(x)) for layer in pair][-1]
                for label, steps in {
                    "training": [engine.training(layer, mode, x, dy) for layer in pair],
                    "inference": [engine.inference(layer, mode, x) for layer in pair],
                }.items():
                    yield _row(f"{name}, {label}", shape, *steps, seconds)

    table("Keras's layers, beside the nearest stock layer", HEADER, rows())


def every_module(mode, seconds):
    import torch
    from torch import nn

    from bwref import torch as modules

    def pairs(x):
        width = x.shape[1]
        norm, instance = partial(nn.BatchNorm2d, width), nn.InstanceNorm2d(width, affine=True)
        fitted = modules.Whitening(bwref.fit_whitening(x.numpy(), axis=1))
        return {
            "BatchWhitening": (modules.BatchWhitening(width), norm()),
            "zca": (modules.BatchWhitening(width, method="zca"), norm()),
            "InstanceWhitening": (modules.InstanceWhitening(width), instance),
            "GroupWhitening": (modules.GroupWhitening(width, groups=8), nn.GroupNorm(8, width)),
            "SwitchableWhitening": (modules.SwitchableWhitening(width), instance),
            "Whitening": (fitted, nn.Conv2d(width, width, 1)),
            "PatchWhitening": (
                modules.PatchWhitening(width, 2).adapt(x),
                nn.Conv2d(width, 4 * width, 2),
            ),
        }

    def train(module, x):
        y = module.train()(x.detach().requires_grad_())
        y.backward(y.detach())

    @torch.no_grad()
    def infer(module, x):
        module.eval()(x)

    def rows():
        for shape in MAPS:
            x = torch.randn(shape).movedim(-1, 1).contiguous()
            for name, pair in pairs(x).items():
                for label, step in {"training": train, "inference": infer}.items():
                    steps = [partial(step, module, x) for module in pair]
                    yield _row(f"{name}, {label}", shape, *steps, seconds)

    table("PyTorch's modules, beside the nearest stock module", HEADER, rows())


def _covariance(x):
    centered = x - x.mean(-2, keepdims=True)
    return centered, centered.swapaxes(-1, -2) @ centered / x.shape[-2]


def _root(covariance, power=-0.5):
    values, vectors = np.linalg.eigh(covariance)
    return vectors * (values[..., None, :] + 1e-3) ** power @ vectors.swapaxes(-1, -2)


def _zca(x):
    centered, covariance = _covariance(x)
    return centered @ _root(covariance)


def _function_pairs(x, given):
    """``given`` is ``x`` as an array of the library under test."""
    centered, covariance = _covariance(x)
    matrix, transform = _root(covariance), bwref.fit_whitening(given)
    shape, estimator = (2, -1, x.shape[1]), bwref.RunningEstimator("zca")
    reshape = np.reshape if given is x else keras.ops.reshape
    examples, as_given = reshape(given, shape), bwref.moments(given).covariance[0]
    plain_examples = partial(_zca, x.reshape(shape))
    return {
        "whiten, zca": (partial(bwref.whiten, given, "zca"), partial(_zca, x)),
        "whiten, itn-cor": (partial(bwref.whiten, given, "itn-cor"), partial(_zca, x)),
        "moments": (partial(bwref.moments, given), partial(_covariance, x)),
        "whitening_matrix": (
            partial(bwref.whitening_matrix, as_given, "zca"),
            partial(_root, covariance),
        ),
        "RunningEstimator.update": (
            partial(estimator.update, estimator.init(given), given),
            partial(_zca, x),
        ),
        "color": (partial(bwref.color, given, as_given), lambda: x @ matrix),
        "fit_whitening": (
            partial(bwref.fit_whitening, given),
            lambda: _root(_covariance(np.float64(x))[1]),
        ),
        "a fitted transform": (partial(transform.apply, given), lambda: (x - centered[0]) @ matrix),
        "instance_whiten": (
            partial(bwref.instance_whiten, examples, "zca", group_size=None),
            plain_examples,
        ),
        "transfer": (
            partial(bwref.transfer, given, given),
            lambda: _zca(x) @ _root(_covariance(x)[1], 0.5),
        ),
        "spectrum": (
            partial(bwref.spectrum, given),
            lambda: np.linalg.eigvalsh(_covariance(np.float64(x))[1]),
        ),
    }


def every_function(mode, seconds):
    def rows(convert):
        for shape in ROWS:
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            for name, (own, plain) in _function_pairs(x, convert(x)).items():
                yield _row(name, shape, partial(_finished, own), plain, seconds)

    table("Functions on the backend's arrays, eagerly", HEADER, rows(keras.ops.convert_to_tensor))
    if mode == "graph":
        table("Functions on NumPy's arrays", HEADER, rows(np.asarray))


def _finished(function):
    for leaf in keras.tree.flatten(function()):
        getattr(leaf, "block_until_ready", tuple)()


SUITES = {
    "every-layer": every_layer,
    "every-module": every_module,
    "every-function": every_function,
}
