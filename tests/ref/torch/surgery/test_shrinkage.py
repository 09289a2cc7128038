"""`recalibrate` and `convert` shrink as training does, whatever their own batches are."""

import numpy as np
import pytest
import torch
from torch import nn

from bwref.torch import BatchWhitening, convert, freeze, recalibrate
from tests.support import oracle
from tests.support.oracle import assert_close


@pytest.fixture
def x(rng):
    rows = oracle.with_spectrum(rng, 2048, np.geomspace(0.05, 20, 32))
    return torch.tensor(rows, dtype=torch.float32)


def assert_shrunk(module, rows, samples):
    expected = oracle.covariances(rows, None, 1e-5, "auto" if samples else 0, samples)
    assert_close(module.running_covariance, expected, 1e-4)


@pytest.mark.parametrize("momentum", ["auto", 0.1, None])
@pytest.mark.parametrize("batch_size", [50, 2048])
def test_recalibrate_goes_by_the_usual_batch_and_not_by_a_short_last_one(x, momentum, batch_size):
    module = BatchWhitening(32, momentum=momentum)
    for length in (64, 24, 24, 3):
        module(x[:length])
    (loaded := BatchWhitening(32, momentum=momentum)).load_state_dict(module.state_dict())
    recalibrate(loaded, x, batch_size=batch_size)
    assert_shrunk(loaded, x, 24)


def test_only_kept_positions_count(x):
    module, mask = BatchWhitening(32, axis=-1), torch.arange(16).expand(4, 16) < 10
    module(x[:64].view(4, 16, 32), mask)
    recalibrate(module, x)
    assert_shrunk(module, x, 40)


def test_a_module_that_has_not_trained_with_shrinkage_gets_none(x):
    recalibrate(module := BatchWhitening(32), x)
    assert_shrunk(module, x, None)


@pytest.mark.parametrize("batch_size", [None, 6])
@pytest.mark.parametrize("recovery", ["scale_shift", "group_coloring"])
def test_convert_counts_the_positions_of_a_training_batch(x, recovery, batch_size):
    batches = x.view(-1, 4, 32).mT.split(100)
    new = convert(nn.BatchNorm1d(32), data=list(batches), batch_size=batch_size, recovery=recovery)
    assert_shrunk(new, x, 4 * (batch_size or 32))
    assert (new.momentum, new.shrinkage is None) == (
        "auto",
        bool(batch_size) or recovery == "scale_shift",
    )


@pytest.mark.parametrize("told", [True, False])
def test_fine_tuning_starts_from_the_predictions_at_a_large_batch(x, told):
    recalibrate(old := nn.BatchNorm1d(32).eval(), x)
    new = convert(old, data=x, batch_size=len(x) if told else None)
    assert_close(new.train()(x).detach(), old(x).detach(), 1e-3)


def test_a_bad_batch_size_is_refused(x):
    with pytest.raises(ValueError, match="`batch_size` must be an integer, 1 or more"):
        convert(nn.BatchNorm1d(32), data=x, batch_size=0)


def test_a_default_module_freezes_to_a_default_batch_norm(x):
    model = nn.Sequential(nn.Linear(32, 8), BatchWhitening(8))
    model(x)
    assert freeze(model.eval(), to="batch_norm")[1].momentum == nn.BatchNorm1d(8).momentum


def test_a_reset_of_the_statistics_keeps_the_usual_batch(x):
    (module := BatchWhitening(32))(x[:24])
    module.reset_running_stats()
    recalibrate(module, x)
    assert_shrunk(module, x, 24)


def test_a_copy_of_only_the_weights_is_told_what_it_lacks(x):
    nn.init.normal_((copy := BatchWhitening(32)).bias)
    with pytest.warns(UserWarning, match="never seen a batch.*copy the trained model's statistics"):
        recalibrate(copy, x)


def test_a_state_in_float16_whose_count_has_overflowed(x):
    (module := BatchWhitening(32))(x.repeat(40, 1))
    module.load_state_dict({key: value.half() for key, value in module.state_dict().items()})
    recalibrate(module, x)
    assert_shrunk(module, x, 65_504)
