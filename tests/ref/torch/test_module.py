"""The module's own habits, beyond those that it shares with Flax's or with a batch norm."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from bwref.torch import BatchWhitening
from tests.support import oracle
from tests.support.oracle import ESTIMATES, assert_close
from tests.support.versions import HAS_FLAX


@pytest.fixture
def x(rng):
    return torch.tensor(oracle.correlated(rng, (40, 6)), dtype=torch.float32)


@pytest.mark.parametrize("estimate", ESTIMATES)
def test_the_state_dict_names_its_estimate(estimate):
    [other] = set(ESTIMATES) - {estimate}
    state = BatchWhitening(6, estimate=estimate).state_dict()
    usual = [x.replace("var", estimate) for x in nn.BatchNorm1d(6).state_dict()]
    assert list(state) == [*usual, "running_steering", "method_itn_cor"]
    with pytest.raises(RuntimeError, match=f"Missing key.*running_{other}"):
        BatchWhitening(6, estimate=other).load_state_dict(state)


def test_bn_is_a_batch_norm(x):
    assert_close(
        BatchWhitening(6, method="bn")(x).detach(), nn.BatchNorm1d(6, 1e-3)(x).detach(), 1e-5
    )


@pytest.mark.parametrize("estimate", ESTIMATES)
def test_a_cumulative_average_skips_unusable_batches(x, estimate):
    module = BatchWhitening(6, momentum=None, method="zca", estimate=estimate)
    batches = [x[:10] / 100, x[10:]]  # The first is short, and its G far from the identity.
    for batch in (x[:0], batches[0], x / 0, batches[1]):
        module(batch)
    matrices = [oracle.covariance_of(batch) + 1e-3 * np.eye(6) for batch in batches]
    if estimate == "whitening":
        matrices = [oracle.whitening_matrix(each, "zca") for each in matrices]
    assert module.num_batches_tracked == 2
    assert_close(module.get_buffer(f"running_{estimate}")[0], np.mean(matrices, axis=0), 1e-4)


def test_without_running_statistics_eval_goes_by_the_batch(x):
    module = BatchWhitening(6, affine=False, track_running_stats=False).eval()
    assert list(module.state_dict()) == ["method_itn_cor"]
    assert_close(module(x), oracle.layer(x, "itn-cor", epsilon=1e-5), 1e-4)


def test_tracking_can_be_turned_off_later(x):
    module = BatchWhitening(6)
    module.track_running_stats = False
    assert_close(module(x).detach(), oracle.layer(x, "itn-cor", epsilon=1e-5), 1e-4)
    assert not module.running_mean.any()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_cast_to_half_precision_keeps_the_statistics(x, half):
    module = BatchWhitening(6)
    module(1e4 * x)
    before = module.running_covariance.clone()
    assert module.to(half).weight.dtype == half
    assert torch.equal(module.running_covariance, before)
    assert module.eval()(x.to(half)).dtype == half


def test_a_transposed_sequence_comes_out_as_from_a_batch_norm(rng):
    x = torch.tensor(oracle.correlated(rng, (5, 7, 6)), dtype=torch.float32).transpose(1, 2)
    y = BatchWhitening(6)(x).detach()
    assert_close(y, oracle.layer(x, "itn-cor", epsilon=1e-5, axis=1), 1e-4)
    assert y.stride() == nn.BatchNorm1d(6)(x).stride()


def test_eval_follows_a_write_that_torch_does_not_count():
    module, x = BatchWhitening(3, method="zca").eval(), torch.ones(1, 3)
    module(x)
    module.running_covariance.data.mul_(4)
    assert_close(module(x).detach(), np.full((1, 3), 0.5), 1e-5)


@pytest.mark.slow
def test_a_compiled_module_follows_its_attributes_and_its_mask(x):
    module, mask = BatchWhitening(6, method="bn"), torch.arange(40) % 3 > 0
    function = torch.compile(module, fullgraph=True, backend="aot_eager")
    for scale, momentum in enumerate([1.0, 0.5, 0.25], 1):
        before, module.momentum = module.running_mean.clone(), momentum
        function(scale * x, mask)
        assert_close(module.running_mean, before.lerp(scale * x[mask].mean(0), momentum), 1e-5)


def test_a_pickle_names_no_private_module(x):
    module = BatchWhitening(6)
    module.eval()(x)
    assert b"bwref.torch._" not in pickle.dumps(module)
    assert b"bwref._" not in pickle.dumps(module)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "extra"), [("torch", "torch-module"), *[("flax", "flax")] * HAS_FLAX]
)
def test_it_needs_its_framework_and_no_keras(name, extra):
    def importing(*absent):
        program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import bwref.{name}"
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert importing("keras", "tensorflow", *{"torch", "flax"} - {name}).returncode == 0
    assert importing(name).stderr.endswith(f"`pip install '.[{extra}]'`\n")


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_covariance"])
def test_a_tensor_of_another_shape_is_refused(x, name, training):
    module = BatchWhitening(6, group_size=3).train(training)
    getattr(module, name).data = getattr(module, name).data[:1]
    with pytest.raises(ValueError, match=r"shape` must be \(.*to fit the input"), torch.no_grad():
        module(x)
