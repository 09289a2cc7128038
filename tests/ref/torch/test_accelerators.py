"""What a module does on other hardware than this, which is mocked, and under torch.compile."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bwref._arrays.namespaces.torch import TorchNamespace
from bwref.torch import BatchWhitening
from tests.support import oracle
from tests.support.oracle import assert_close

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_)


class Products(TorchDispatchMode):
    """Lists the shapes of each product's factors, and may round them to bfloat16 as oneDNN does."""

    def __init__(self, *, coarse=False):
        super().__init__()
        self.shapes, self.coarse = [], coarse

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket in PRODUCTS:
            *others, a, b = arguments
            self.shapes.append((a.shape, b.shape))
            if self.coarse and a.dtype == torch.float32:
                arguments = (*others, a.bfloat16().float(), b.bfloat16().float())
        return function(*arguments, **(options or {}))


@pytest.fixture
def on_a_gpu(monkeypatch):
    real = TorchNamespace.__init__

    def pretend(self, device):
        real(self, device)
        self.accelerated = self.splits_long_sums = True

    monkeypatch.setattr(TorchNamespace, "__init__", pretend)
    monkeypatch.setenv("BWREF_KERNELS", "portable")


def step(module, x, dy):
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    y = module(x)
    y.backward(torch.tensor(dy, dtype=torch.float32))
    return y.detach().numpy(), x.grad.numpy()


def assert_right(results, x, dy, method, tolerance, **settings):
    assert_close(results[0], oracle.layer(x, method, **settings), tolerance)
    oracle.assert_gradient(
        results[1], oracle.loss_near(x, dy, method, shrinkage=None, **settings), x, tolerance
    )


@pytest.mark.parametrize("method", ["zca", "itn"])
def test_the_setting_for_coarse_products_does_not_reach_the_whitening(rng, method):
    x = oracle.with_spectrum(rng, 400, np.geomspace(1, 1e-3, 8))
    dy, before = rng.normal(size=x.shape), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with Products(coarse=True):
            results = step(BatchWhitening(8, 1e-5, method=method), x, dy)
    finally:
        torch.set_float32_matmul_precision(before)
    assert_right(results, x, dy, method, 1e-3, epsilon=1e-5)


@pytest.mark.parametrize("rows", [8192, 8191])
def test_a_gpu_gets_many_short_sums_and_not_a_few_long_ones(on_a_gpu, rng, rows):
    x, dy = oracle.correlated(rng, (rows, 32)), rng.normal(size=(rows, 32))
    with Products() as products:
        results = step(BatchWhitening(32, 1e-3, method="itn", group_size=16), x, dy)
    assert max(a[-1] for a, _ in products.shapes) < 1024
    assert_right(results, x, dy, "itn", 1e-3, group_size=16)


def test_a_frozen_module_in_a_training_step_does_not_wait_for_the_gpu(on_a_gpu, rng):
    module, x = BatchWhitening(6, 1e-3, 1.0, method="zca"), oracle.correlated(rng, (50, 6))
    module(torch.tensor(x).float())
    module.eval()
    with mock.patch("torch.equal", side_effect=AssertionError("waited")):
        for _ in range(2):
            assert_close(step(module, x, x)[0], oracle.layer(x, "zca"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_a_compiled_step_runs_the_fused_kernels(rng, backend, dynamic):
    from bwref._passes.cpu import library

    torch.compiler.reset()
    module = BatchWhitening(6, 1e-3, 1.0, group_size=4)
    module.compile(fullgraph=True, backend=backend, dynamic=dynamic)
    for rows in (9, 9 + dynamic):
        x, dy = oracle.correlated(rng, (rows, 6, 5), 1), rng.normal(size=(rows, 6, 5))
        real = library.Call.run
        with mock.patch.object(library.Call, "run", autospec=True, side_effect=real) as run:
            results = step(module, x, dy)
        assert run.call_count == 2
        assert_right(results, x, dy, "itn-cor", 1e-3, axis=1, group_size=4)
        assert_close(module.running_mean, x.mean((0, 2)), 1e-5)


@pytest.mark.slow
def test_an_exported_program_has_none_of_our_operators():
    program = torch.export.export(BatchWhitening(6), (torch.randn(20, 6),))
    assert "bwref" not in " ".join(str(node.target) for node in program.graph.nodes)
