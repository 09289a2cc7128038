"""The PyTorch and Flax modules beside their frameworks' own batch norms."""

import numpy as np

from tests.benchmarks.contenders import IMAGES, engine
from tests.benchmarks.timing import geometric_mean, medians, table

METHODS = ("itn-cor", "itn", "zca", "cholesky")


def _images(case, seed):
    return np.random.default_rng(seed).standard_normal(case.shape, np.float32)


def _on_torch(case, name, channels_last):
    import torch

    from bwref.torch import BatchWhitening

    device, features = "cuda" if engine.GPU else "cpu", case.shape[-1]
    x, dy = (torch.tensor(_images(case, i), device=device).movedim(-1, 1) for i in (0, 1))
    x, dy = (x, dy) if channels_last else (x.contiguous(), dy.contiguous())
    if name == "BN":
        module = (torch.nn.BatchNorm2d if x.ndim == 4 else torch.nn.BatchNorm1d)(
            features, device=device
        )
    else:
        module = BatchWhitening(features, method=name, group_size=case.group_size, device=device)

    def step(x):
        return (y := module(x)), torch.autograd.grad(y, [x, *module.parameters()], dy)

    return engine.compiled(step, "torch", x.requires_grad_())


def _on_jax(case, name, channels_last):
    import jax
    from flax import nnx

    from bwref.flax import BatchWhitening

    axis, features = -1 if channels_last else 1, case.shape[-1]
    x, dy = (jax.numpy.moveaxis(_images(case, i), -1, axis) for i in (0, 1))
    if name == "BN":
        module = nnx.BatchNorm(features, axis=axis, rngs=nnx.Rngs(0))
    else:
        settings = {"axis": axis, "method": name, "group_size": case.group_size}
        module = BatchWhitening(features, **settings, rngs=nnx.Rngs(0))
    graph, parameters, statistics = nnx.split(module, nnx.Param, nnx.BatchStat)

    def step(parameters, statistics, x, dy):
        def call(parameters, x):
            module = nnx.merge(graph, parameters, statistics, copy=True)
            return module(x), nnx.state(module, nnx.BatchStat)

        y, pullback, statistics = jax.vjp(call, parameters, x, has_aux=True)
        return y, pullback(dy), statistics

    return engine.compiled(step, "jax", parameters, statistics, x, dy)


def training(mode, case, name, channels_last=True):
    """A function that runs the framework's ``"BN"``, or a method, forward and backward."""
    return {"torch": _on_torch, "jax": _on_jax}[mode](case, name, channels_last)


def modules(mode, seconds):
    def rows(channels_last):
        found = []
        for case in IMAGES:
            steps = {name: training(mode, case, name, channels_last) for name in ("BN", *METHODS)}
            times = medians(steps, seconds)
            found.append([times[method] / times["BN"] for method in METHODS])
            yield [str(case), 1e3 * times["BN"], *found[-1]]
        yield ["geometric mean", "", *map(geometric_mean, zip(*found, strict=True))]

    header = ["shape, group size", "BN, ms", *(f"{method} ÷ BN" for method in METHODS)]
    for title, channels_last in (("channels last", True), ("channels first", False)):
        table(f"The framework's own modules, {title}", header, rows(channels_last))


SUITES = {"modules": modules}
