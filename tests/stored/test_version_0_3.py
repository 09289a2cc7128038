"""What version 0.3 stored keeps its predictions, and its steered average goes on where it was."""

import pickle

import keras
import numpy as np
import pytest
import torch

import bwref.torch
from bwkeras.layers import BatchWhitening
from tests.support.harness import OLD_KERAS, to_numpy
from tests.support.oracle import DATA, assert_close

FOLDER = DATA / "version-0.3"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
X = EXPECTED["x"]


def assert_as_it_was(call):
    """``call(training)`` runs the layer on X."""
    assert_close(call(False), EXPECTED["y"], 1e-4)
    call(True)
    assert_close(call(False), EXPECTED["y_after_a_step"], 1e-4)


@pytest.mark.skipif(OLD_KERAS, reason="Keras 3.16 wrote the files")
def test_keras_models():
    model = keras.saving.load_model(FOLDER / "model.keras")
    assert_as_it_was(lambda training: to_numpy(model(X, training=training)))
    stem = keras.saving.load_model(FOLDER / "patches.keras")
    assert_close(to_numpy(stem(EXPECTED["images"])), EXPECTED["patches"], 1e-5)


def test_keras_weights():
    model = keras.Sequential([keras.Input((6,)), BatchWhitening()])
    model.load_weights(FOLDER / "model.weights.h5")
    assert_as_it_was(lambda training: to_numpy(model(X, training=training)))


def test_torch():
    (loaded := bwref.torch.BatchWhitening(6, 1e-3)).load_state_dict(torch.load(FOLDER / "state.pt"))
    for module in (loaded, torch.load(FOLDER / "module.pt", weights_only=False)):
        assert_as_it_was(lambda training, m=module: m.train(training)(torch.tensor(X)).detach())


@pytest.mark.slow
def test_flax():
    import jax
    from flax import nnx, serialization

    from bwref.flax import BatchWhitening

    graph, state = nnx.split(BatchWhitening(6, epsilon=1e-3, rngs=nnx.Rngs(0)))
    values = serialization.msgpack_restore((FOLDER / "flax.msgpack").read_bytes())
    nnx.replace_by_pure_dict(state, jax.device_put(values))
    module = nnx.merge(graph, state)
    assert_as_it_was(lambda training: module(X, not training))


def test_a_report():
    report = pickle.loads((FOLDER / "report.pickle").read_bytes())
    assert str(report) == (FOLDER / "report.txt").read_text("utf-8")
    assert [each.method for each in report.layers[0].scatters][:2] == ["bn", "pca"]
