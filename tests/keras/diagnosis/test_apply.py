"""`Report.apply`."""

from dataclasses import replace

import keras
import numpy as np
import pytest

import bwkeras
from bwkeras.layers import BatchWhitening
from bwref._tools.diagnosis import Suggestion
from tests.support import oracle
from tests.support.harness import to_numpy
from tests.support.oracle import assert_close

NAMES = ("a", "b", "c", "frozen")


@pytest.fixture(scope="module")
def diagnosed():
    rng = np.random.default_rng(0)
    norms = [keras.layers.BatchNormalization(name=name) for name in NAMES]
    x = start = keras.Input((8,))
    for norm in (*norms, norms[0]):
        x = keras.layers.Dense(8, "tanh")(norm(x))
    model, data = keras.Model(start, x), oracle.correlated(rng, (512, 8)).astype("float32")
    for norm in norms:
        norm.set_weights([rng.uniform(0.5, 2, 8) for _ in range(4)])
    norms[-1].trainable = False
    return model, data, bwkeras.diagnose(model, data, batch_size=256, num_batches=4)


def suggesting(report, *sizes):
    advice = (Suggestion("itn" if size > 1 else "bn", size, "") for size in sizes)
    layers = (replace(x, suggestion=s) for x, s in zip(report.layers, advice, strict=True))
    return replace(report, layers=tuple(layers))


def sizes_in(model):
    return [getattr(model.get_layer(name), "group_size", 1) for name in NAMES]


@pytest.mark.parametrize("once", [False, True])
def test_the_advice_is_followed_and_the_predictions_stay(diagnosed, once):
    model, x, report = diagnosed
    new = suggesting(report, 8, 8, 1, 8, 4).apply(model, iter([x]) if once else x)
    assert (sizes_in(new), sizes_in(model)) == ([4, 8, 1, 1], [1] * 4)
    assert_close(to_numpy(new(x)), to_numpy(model(x)), 1e-3)


def test_without_keeping_them_there_is_no_coloring(diagnosed):
    model, x, report = diagnosed
    assert report.apply(model, x, keep_predictions=False).get_layer("b").gamma.shape == (8,)


def test_with_nothing_to_change_it_is_still_a_copy(diagnosed):
    model, x, report = diagnosed
    new = suggesting(report, *[1] * 5).apply(model, x)
    assert not set(map(id, new.weights)) & set(map(id, model.weights))
    assert_close(to_numpy(new(x)), to_numpy(model(x)), 1e-6)


def test_other_models(diagnosed):
    _, x, report = diagnosed
    other = keras.Sequential([keras.Input((8,)), BatchWhitening(method="zca", name="b")])
    with pytest.raises(ValueError, match="of another model"):
        report.apply(other, x)
    with pytest.warns(UserWarning, match="'b' already whiten"):
        bwkeras.diagnose(other, x, batch_size=256, num_batches=4).apply(other, x)
