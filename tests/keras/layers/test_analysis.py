"""What a researcher reads off a layer: its SND and its G."""

import keras
import numpy as np
import pytest

import bwref
from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import BACKEND, to_numpy

SIZES = {"batch_size": 16, "num_batches": 4, "num_samples": 2, "rng": 0}


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("method", ["bn", "zca"])
def test_snd_runs_a_layer_in_training_mode_and_does_not_change_it(rng, method, is_built):
    x = oracle.correlated(rng, (60, 4, 3), axis=1)
    layer = (
        keras.layers.BatchNormalization(1) if method == "bn" else BatchWhitening(1, method=method)
    )
    if is_built:
        layer.build(x.shape)
    before = layer.get_weights()
    expected = bwref.snd(x, lambda batch: oracle.whiten(batch, method, axis=1), axis=1, **SIZES)
    assert bwref.snd(x, layer, **SIZES) == pytest.approx(expected, rel=1e-3)
    assert layer.built == is_built
    np.testing.assert_equal(layer.get_weights(), before)


def test_a_frozen_layer_is_refused_and_does_not_seem_quiet(rng):
    with pytest.raises(ValueError, match="is frozen"):
        bwref.snd(rng.normal(size=(60, 4)), BatchWhitening(trainable=False), **SIZES)


if BACKEND == "torch":

    def test_a_wrapped_module_keeps_its_state(rng):
        import torch

        layer = keras.layers.TorchModuleWrapper(module := torch.nn.BatchNorm1d(4).eval())
        assert bwref.snd(5 + rng.normal(size=(60, 4)), layer, **SIZES) > 0.1
        assert not any([module.training, module.running_mean.any()])


def test_dropout_draws_anew_for_every_batch():
    (layer := keras.layers.Dropout(0.5, seed=0)).build((None, 400))
    seed = to_numpy(layer.variables[0]).copy()
    # Each feature is 0 or 2, and so 1 from its mean.
    found = bwref.snd(np.ones((16, 400)), layer, **{**SIZES, "num_batches": 30})
    assert found == pytest.approx(20, rel=0.05)
    np.testing.assert_equal(to_numpy(layer.variables[0]), seed)


@pytest.mark.parametrize("estimate", oracle.ESTIMATES)
def test_the_whitening_matrix_is_that_of_inference(rng, estimate):
    layer = BatchWhitening(method="zca", group_size=3, momentum=0, estimate=estimate)
    with pytest.raises(ValueError, match="not built"):
        layer.whitening_matrix()
    layer(x := np.float32(oracle.correlated(rng, (50, 5))), training=True)
    first, last = (oracle.whitening_matrix(block, "zca") for block in oracle.covariances(x, 3))
    expected = [first, np.pad(last, (0, 1)) + np.diag([0, 0, 1])]
    oracle.assert_close(to_numpy(layer.whitening_matrix()), np.array(expected), 1e-4)
