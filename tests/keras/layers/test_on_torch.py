"""The layer under PyTorch's own engines: torch.distributed and autocast."""

import keras
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bwkeras
from bwkeras import freeze
from bwkeras.layers import BatchWhitening
from tests.support import oracle, replicas
from tests.support import worker_torch as worker
from tests.support.harness import run
from tests.support.oracle import ESTIMATES, METHODS, assert_close


@pytest.mark.slow
def test_two_processes(tmp_path):
    results = replicas.run_workers("tests.support.worker_torch", tmp_path, [{}, {}])
    for scenario in replicas.SCENARIOS:
        replicas.assert_replicas(scenario, results[scenario])

    for weights in results["trained"]:
        for pair in zip(weights, worker.train_in_parallel(None), strict=True):
            assert_close(*pair, 1e-4)

    for shape in worker.MESHES:
        expected = worker.train_on_a_mesh(None, copies=shape[0])
        for weights in results[shape]:
            for pair in zip(weights, expected, strict=True):
                np.testing.assert_allclose(*pair, atol=1e-4)

    dx, *d_weights = zip(*results["penalty"], strict=True)
    joined = [np.concatenate(dx), *(np.add(*pair) for pair in d_weights)]
    for pair in zip(joined, worker.penalty_gradients(None), strict=True):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("method", METHODS)
def test_autocast_leaves_the_precision(rng, method, axis):
    x, dy = oracle.correlated(rng, (9, 6, 8), axis), rng.normal(size=(9, 6, 8))
    with torch.autocast("cpu"):
        y, dx, _ = run(BatchWhitening(axis, method=method), x, dy)
    assert_close(y, oracle.layer(x, method, axis=axis), 1e-4)
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, method, shrinkage=None, axis=axis), x, 1e-3)


def test_the_output_can_be_changed_in_place(rng):
    x = oracle.correlated(rng, (20, 2, 3))
    tensor = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    BatchWhitening()(tensor, training=True).tanh_().sum().backward()
    oracle.assert_gradient(
        tensor.grad, lambda x: np.tanh(oracle.layer(x, "itn-cor")).sum(), x, 1e-4
    )


class Transfers(TorchDispatchMode):
    """Lists the operations that touch a tensor on the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        tensors = [x for x in tree_leaves((arguments, result)) if torch.is_tensor(x)]
        self.found += [str(function)] * any(not x.is_meta for x in tensors)
        return result


@pytest.mark.parametrize("estimate", ESTIMATES)
@pytest.mark.parametrize("method", METHODS)
def test_a_step_stays_on_its_device(method, estimate):
    # The meta device has no values, so waiting for one raises an error.
    with keras.device("meta"):
        layer = BatchWhitening(method=method, estimate=estimate, group_size=16)
        layer.build((50, 7, 40))
        x = torch.empty(50, 7, 40, device="meta", requires_grad=True)
        with Transfers() as transfers:
            for mask in (None, x[..., 0] > 0):
                layer(x, training=True, mask=mask).sum().backward()
    assert transfers.found == []
    assert x.grad.is_meta


def test_inference_mode_leaves_nothing_that_autograd_refuses(rng):
    layer, x = BatchWhitening(epsilon=0), torch.tensor(rng.normal(size=(5, 3)), dtype=torch.float32)
    layer.build(x.shape)
    with torch.inference_mode():
        expected = layer(x).sum(0)
    layer(x).sum().backward()
    assert_close(layer.gamma.value.grad, expected, 1e-5)


def test_inference_follows_a_write_that_torch_does_not_count():
    layer, x = BatchWhitening(method="zca"), torch.ones(1, 3)
    layer(x)
    layer.moving_covariance.value.data.mul_(4)
    assert_close(layer(x).detach(), np.full((1, 3), 0.5), 1e-5)


def test_freeze_allows_for_a_gpus_convolutions_in_tf32(monkeypatch, rng):
    def in_tf32(x):
        return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)

    real = torch.nn.functional.conv2d
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda x, w, *a, **k: real(in_tf32(x), in_tf32(w), *a, **k)
    )
    keras.utils.set_random_seed(0)
    x = rng.normal(10, size=(16, 8, 8, 3)).astype("float32")
    stack = [keras.Input(x.shape[1:]), keras.layers.Conv2D(8, 3), BatchWhitening(momentum=0)]
    (model := keras.Sequential(stack))(x, training=True)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    frozen = freeze(model, data=x)
    assert not any(isinstance(layer, BatchWhitening) for layer in frozen.layers)
    assert_close(frozen(x).detach(), model(x).detach(), 1e-2)


@pytest.mark.parametrize(
    "make",
    [
        bwkeras.layers.BatchWhitening,
        bwkeras.layers.InstanceWhitening,
        bwkeras.layers.SwitchableWhitening,
        lambda: bwkeras.layers.GroupWhitening(2),
        lambda: bwkeras.layers.PatchWhitening(2),
        bwkeras.layers.Whitening,
    ],
)
def test_a_host_tensor_moves_to_the_weights(make):
    x = torch.randn(8, 5, 5, 4)
    with keras.device("meta"):
        layer = make()
        layer.build(x.shape)
        if hasattr(layer, "adapt"):
            layer._count.is_set = True  # The meta device can hold no statistics.
        assert layer(x, training=True).is_meta
