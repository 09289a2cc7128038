"""What a researcher reads off a module: its SND and its G."""

import numpy as np
import pytest
import torch

import bwref
from bwref.torch import BatchWhitening
from tests.support import oracle


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("method", ["bn", "zca"])
def test_snd_runs_a_module_in_training_mode_and_does_not_change_it(rng, method, convert):
    x = oracle.correlated(rng, (60, 4, 3), axis=1)
    module = torch.nn.BatchNorm1d(4, 1e-3) if method == "bn" else BatchWhitening(4, method=method)
    sizes = {"batch_size": 16, "num_batches": 4, "num_samples": 2, "rng": 0}
    expected = bwref.snd(x, lambda batch: oracle.whiten(batch, method, axis=1), axis=1, **sizes)
    assert bwref.snd(convert(x), module.eval(), **sizes) == pytest.approx(expected, rel=1e-3)
    assert not any([module.training, module.running_mean.any(), module.num_batches_tracked])


def test_the_whitening_matrix_is_that_of_inference(rng):
    module, x = (
        BatchWhitening(6, 1e-3, 1, method="zca", group_size=3),
        oracle.correlated(rng, (50, 6)),
    )
    module(torch.tensor(x).float())
    expected = [oracle.whitening_matrix(block, "zca") for block in oracle.covariances(x, 3)]
    oracle.assert_close(module.whitening_matrix().numpy(), np.array(expected), 1e-4)
    with pytest.raises(ValueError, match="track_running_stats"):
        BatchWhitening(6, track_running_stats=False).whitening_matrix()
