import contextlib

import numpy as np
import torch

from bwref.torch import BatchWhitening
from tests.support.native_modules import Contract


def tensor(x, dtype):
    x = np.asarray(x)
    return torch.tensor(x.astype("float32") if x.dtype.name == "bfloat16" else x).to(dtype)


def array(x):
    return x.detach().double().numpy().astype(str(x.dtype).removeprefix("torch."))


class TestModule(Contract):
    wide, float64 = True, contextlib.nullcontext

    def make(self, features, dtype="float32", epsilon=1e-3, momentum="auto", axis=-1, **arguments):
        dtype, on_new = (
            getattr(torch, dtype),
            momentum if isinstance(momentum, str) else 1 - momentum,
        )
        return BatchWhitening(features, epsilon, on_new, axis=axis, dtype=dtype, **arguments)

    def run(self, module, x, dy=None, training=True, mask=None):
        dy = np.random.default_rng(2).normal(size=x.shape) if dy is None else dy
        x = tensor(x, getattr(torch, x.dtype.name)).requires_grad_()
        y = module.train(training)(x, None if mask is None else torch.tensor(mask))
        dx, *d_weights = torch.autograd.grad(y, [x, *module.parameters()], tensor(dy, y.dtype))
        return array(y), array(dx), list(map(array, d_weights))

    def statistics(self, module):
        return [array(module.get_buffer(f"running_{name}")) for name in ("mean", module.estimate)]

    def set_recovery(self, module, weight, bias):
        values = {"weight": torch.tensor(weight), "bias": torch.tensor(bias)}
        module.load_state_dict(values, strict=False)
