"""The race is fair only if its Muon is Optax's, and its seconds are read off the curves rightly."""

import math

import keras
import numpy as np
import pytest

from tests.benchmarks.race import training, tuning
from tests.benchmarks.race.data import Examples
from tests.benchmarks.race.muon import Muon
from tests.benchmarks.race.report import seconds_to_reach
from tests.support import oracle


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 3, 3, 4), (1, 1, 2, 8)])
def test_muon_steps_as_optax_does(rng, shape):
    optax = pytest.importorskip("optax", reason="Flax brings it, from Python 3.11")
    start, *gradients = rng.standard_normal((4, *shape), np.float32)
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    theirs = optax.contrib.muon(0.1, beta=0.9, weight_decay=0.2, muon_weight_dimension_numbers=axes)
    expected, state = start, theirs.init(start)
    kernel, ours = keras.Variable(start), Muon(0.1, 0.9, weight_decay=0.2)
    for gradient in gradients:
        update, state = theirs.update(gradient, state, expected)
        expected = expected + update
        ours.apply([keras.ops.convert_to_tensor(gradient)], [kernel])
    oracle.assert_close(kernel.numpy() - start, np.asarray(expected) - start, 1e-4)


def test_tuning_finds_an_optimum_that_falls_with_the_length():
    def score(run):
        return -abs(math.log(run.rate * run.epochs / 1.6)) - abs(math.log(run.decay / 1e-3))

    start = training.Run("narrow", training.Recipe(), 1, rate=0.1, decay=16e-3)
    start = tuning.climb(start, score, tuning.both_ways("rate", "decay"))
    found = [(run.rate, run.decay) for run in tuning.over_lengths(start, (1, 4), score)]
    assert found == [(1.6, 1e-3), (0.4, 1e-3)]


@pytest.mark.parametrize(("target", "seconds"), [(65, 20), (70, 40), (71, None), (59, None)])
def test_seconds_are_interpolated_and_never_extrapolated(target, seconds):
    assert seconds_to_reach([(10, 60), (40, 70)], target) == pytest.approx(seconds)


def test_an_epoch_keeps_each_image_with_its_label(rng):
    labels = rng.integers(10, size=256)
    images = np.broadcast_to(np.uint8(labels)[:, None, None, None], (256, 4, 4, 3))
    run = training.Run("narrow", training.Recipe(), 1, 0.1, 0)
    x, y = map(np.concatenate, zip(*training.batches(Examples(images, labels), run), strict=True))
    assert sorted(y.argmax(1)) == sorted(labels)
    np.testing.assert_equal(
        64 * x + 120, np.broadcast_to(y.argmax(1)[:, None, None, None], x.shape)
    )
