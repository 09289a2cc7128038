"""What a coloring within groups adds to the module's contract."""

from unittest import mock

import numpy as np
import pytest
import torch

from bwref._batch import step as plan
from bwref._passes.cpu import library
from bwref.torch import BatchWhitening
from tests.ref.torch import test_contract
from tests.support import oracle
from tests.support.hard_inputs import CHECKS, EPSILON
from tests.support.oracle import DEFAULT, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:A batch of")
run = test_contract.TestModule().run


@pytest.mark.parametrize("kernels", ["cpu", "portable-cpu", "portable-accelerator"])
@pytest.mark.parametrize("method", [DEFAULT, "zca"])
def test_the_padding_of_the_last_group_has_no_effect(rng, monkeypatch, kernels, method):
    monkeypatch.setenv("BWREF_KERNELS", kernels)
    module = BatchWhitening(10, method=method, group_size=4, recovery="group_coloring")
    x, dy = (oracle.correlated(rng, (40, 10)).astype("float32") for _ in range(2))
    gamma = rng.normal(size=(3, 4, 4))
    gamma[2, 2:] = gamma[2, :, 2:] = 1e6
    module.load_state_dict({"weight": torch.tensor(gamma)}, strict=False)
    y, dx, (d_gamma, _) = run(module, x, dy)

    def expected(x=x, gamma=gamma):
        return oracle.layer(x, method, group_size=4, epsilon=module.eps, gamma=gamma)

    assert_close(y, expected(), 1e-4)
    oracle.assert_gradient(dx, lambda x: np.sum(dy * expected(x)), x, 1e-4)
    oracle.assert_gradient(d_gamma, lambda w: np.sum(dy * expected(gamma=w)), gamma, 1e-4)
    assert not d_gamma[gamma == 1e6].any()


@pytest.mark.parametrize("features", [256, 300])
def test_a_wide_layer_runs_as_many_kernels_as_with_a_scale(features, monkeypatch):
    monkeypatch.delenv("BWREF_KERNELS", raising=False)
    monkeypatch.setattr(plan, "_plans", {})

    def kernels(recovery):
        module, real = BatchWhitening(features, recovery=recovery), library.Call.run
        with mock.patch.object(library.Call, "run", autospec=True, side_effect=real) as calls:
            module(torch.randn(80, features, requires_grad=True)).square().sum().backward()
        return calls.call_count

    assert kernels("group_coloring") == kernels("scale_shift") == 2


@pytest.mark.parametrize("check", CHECKS)
def test_hard_input(check):
    def whiten(x, dy=None):
        module = BatchWhitening(x.shape[1], EPSILON, recovery="group_coloring")
        y, dx, d_weights = run(module, x.astype("float32"), dy)
        assert not np.isfinite(y).all() or all(np.isfinite(each).all() for each in d_weights)
        assert module.running_covariance.isfinite().all()
        return y, dx

    check(whiten, DEFAULT, True, None)
