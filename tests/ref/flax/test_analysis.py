"""What a researcher reads off a module: its SND and its G."""

import numpy as np
import pytest
from flax import nnx

import bwref
from bwref.flax import BatchWhitening
from tests.support import oracle


def test_snd_runs_a_module_in_training_mode_and_does_not_change_it(rng):
    x = oracle.correlated(rng, (60, 4))
    module = BatchWhitening(4, use_running_average=True, method="zca", rngs=nnx.Rngs(0))
    sizes = {"batch_size": 16, "num_batches": 4, "num_samples": 2, "rng": 0}
    expected = bwref.snd(x, lambda batch: oracle.whiten(batch, "zca"), **sizes)
    assert bwref.snd(x, module, **sizes) == pytest.approx(expected, rel=1e-3)
    assert module.use_running_average
    assert not module.mean[...].any()


def test_the_whitening_matrix_is_that_of_inference(rng):
    module = BatchWhitening(6, momentum=0, method="zca", group_size=3, rngs=nnx.Rngs(0))
    module(x := oracle.correlated(rng, (50, 6)))
    expected = [oracle.whitening_matrix(block, "zca") for block in oracle.covariances(x, 3)]
    oracle.assert_close(np.asarray(module.whitening_matrix()), np.array(expected), 1e-4)
