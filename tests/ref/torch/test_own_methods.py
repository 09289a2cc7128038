"""Registered methods in the PyTorch module."""

import numpy as np
import pytest
import torch
from torch import nn

import bwref
from bwref.torch import BatchWhitening, convert, freeze
from tests.support import hard_inputs, oracle
from tests.support.oracle import assert_close
from tests.support.own_methods import SAME_AS, registered  # noqa: F401


def step(module, x, dy=None):
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    dy = np.random.default_rng(2).normal(size=x.shape) if dy is None else dy
    y = module(x)
    y.backward(torch.tensor(dy, dtype=torch.float32))
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("name", SAME_AS)
def test_outputs_and_gradients(rng, name):
    x, dy = oracle.correlated(rng, (40, 8)), rng.normal(size=(40, 8))
    module = BatchWhitening(8, 1e-3, 1.0, method=name, group_size=4)
    y, dx = step(module, x, dy)
    expected = oracle.whiten(x, SAME_AS[name], group_size=4)
    assert_close(y, expected, 1e-5)
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, SAME_AS[name], group_size=4), x, 1e-5)
    assert_close(step(module.eval(), x)[0], expected, 1e-5)


@pytest.mark.filterwarnings("ignore:A batch of")
@pytest.mark.parametrize("check", hard_inputs.CHECKS)
@pytest.mark.parametrize("name", ["own-cd", "own-zca"])
def test_hard_inputs(name, check):
    def whiten(x, dy=None):
        return step(BatchWhitening(x.shape[1], hard_inputs.EPSILON, method=name), x, dy)

    check(whiten, SAME_AS[name], True)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["func", "inference mode"])
def test_other_ways_to_a_gradient(rng, how):
    x, dy = oracle.with_spectrum(rng, 20, np.ones(4)), rng.normal(size=(20, 4))
    if how == "func":
        loss = lambda x: (torch.tensor(dy) * bwref.whiten(x, "own-zca")).sum()  # noqa: E731
        dx = torch.func.grad(loss)(torch.tensor(x))
    else:
        with torch.inference_mode():
            dx = bwref.whiten_vjp(torch.tensor(x), "own-zca")[1](torch.tensor(dy))
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, "zca"), x, 1e-5)


def test_a_state_loads_only_with_its_method():
    state = BatchWhitening(4, method="own_cd").state_dict()
    BatchWhitening(4, method="own-cd").load_state_dict(state)
    for other in (None, "cholesky", "own-zca"):
        with pytest.raises(RuntimeError, match="Build the layer with `method='own-cd'`"):
            BatchWhitening(4, method=other).load_state_dict(state)
    state["method_long_lost"] = state.pop("method_own_cd")
    with pytest.raises(RuntimeError, match=r"long-lost'`, after calling `bwref\.register_method`"):
        BatchWhitening(4).load_state_dict(state)


@torch.no_grad()
def test_convert_and_freeze_keep_the_predictions(rng):
    x = torch.tensor(oracle.correlated(rng, (200, 6)), dtype=torch.float32)
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)).eval()
    converted = convert(model, method="own-zca", data=x, recovery="coloring")
    assert converted[1].method == "own-zca"
    assert_close(freeze(converted)(x), model(x), 1e-4)
