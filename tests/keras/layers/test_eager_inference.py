"""Eager inference keeps its G for as long as that is right, and no longer."""

import zipfile
from unittest import mock

import keras
import numpy as np
import pytest

from bwkeras.layers import BatchWhitening
from bwref._batch import running
from tests.support import oracle
from tests.support.harness import statistics, to_numpy
from tests.support.oracle import assert_close


@pytest.fixture
def x(rng):
    return oracle.correlated(rng, (40, 4)).astype("float32")


def network():
    return keras.Sequential(
        [keras.Input((4,)), BatchWhitening(momentum=0.5, name="norm")], name="n"
    )


def test_g_is_derived_once(x):
    model = network()
    with mock.patch.object(
        running, "estimated_whitening", wraps=running.estimated_whitening
    ) as derive:
        for rows in (40, 3, 1):
            model(x[:rows])
    assert derive.call_count == 1


@pytest.mark.parametrize("change", ["assign", "set_weights", "load", "call", "fit", "settings"])
def test_g_follows(change, x, tmp_path):
    model, other = network(), network()
    layer = model.layers[0]
    other(x, training=True)
    before = to_numpy(model(x))
    match change:
        case "assign":
            layer.moving_covariance.assign(other.layers[0].moving_covariance)
        case "set_weights":
            model.set_weights(other.get_weights())
        case "load":
            other.save_weights(tmp_path / "other.weights.h5")
            model.load_weights(tmp_path / "other.weights.h5")
        case "call":
            model(x, training=True)
        case "fit":
            model.compile(keras.optimizers.SGD(0.0), "mse")
            model.fit(x, x, batch_size=40, verbose=0)
        case "settings":
            layer.iterations = 1
    mean, (covariance,) = statistics(layer)
    expected = (x - mean) @ oracle.whitening_matrix(covariance, "itn-cor", layer.iterations).T
    assert_close(to_numpy(model(x)), expected, 1e-4)
    assert np.abs(expected - before).max() > 0.1


def test_a_saved_file_holds_nothing_of_it(x, tmp_path):
    model, stored = network(), []
    for _ in range(2):
        model.save(tmp_path / "model.keras")
        with zipfile.ZipFile(tmp_path / "model.keras") as archive:
            stored.append([archive.read(name) for name in ("model.weights.h5", "config.json")])
        model(x)
    assert len(stored[0][0]) == len(stored[1][0])
    assert stored[0][1] == stored[1][1]
