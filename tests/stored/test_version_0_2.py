"""The default layers of version 0.2 keep their predictions, and can go on training as they did."""

import pickle

import keras
import numpy as np
import pytest
import torch

import bwref.torch
from bwkeras import layers
from tests.ref.torch.hugging_face import from_pretrained
from tests.support.harness import OLD_KERAS, to_numpy
from tests.support.oracle import DATA, assert_close

FOLDER = DATA / "version-0.2"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
X = EXPECTED["x"]
AS_IT_WAS = {"momentum": 0.9, "shrinkage": 0}
KINDS = {"batch": bwref.torch.BatchWhitening, "switchable": bwref.torch.SwitchableWhitening}
each_kind = pytest.mark.parametrize("kind", KINDS)


def assert_as_it_was(name, call):
    """``call(training)`` runs the layer on X."""
    assert_close(call(False), EXPECTED[name], 1e-5)
    call(True)
    assert_close(call(False), EXPECTED[f"{name}-after-a-step"], 1e-5)


def keras_model(**settings):
    x = keras.Input((3, 3, 6))
    norms = [layers.BatchWhitening(**settings), layers.SwitchableWhitening(**settings)]
    return keras.Model(x, keras.layers.Concatenate()([norm(x) for norm in norms]))


@pytest.mark.skipif(OLD_KERAS, reason="Keras 3.16 wrote the file")
def test_a_keras_model():
    model = keras.saving.load_model(FOLDER / "model.keras")
    assert_as_it_was("keras", lambda training: to_numpy(model(X, training=training)))
    keras_model(**AS_IT_WAS).set_weights(model.get_weights())


def test_keras_weights_load_with_or_without_steering_on_either_side(tmp_path):
    (model := keras_model())(X, training=True)
    model.load_weights(FOLDER / "model.weights.h5")
    assert_close(to_numpy(model(X)), EXPECTED["keras"], 1e-5)
    assert not model.layers[1].moving_steering.numpy().any()

    model.save_weights(path := tmp_path / "new.weights.h5")
    for each in (FOLDER / "model.weights.h5", path):
        (fixed := keras_model(**AS_IT_WAS)).load_weights(each)
        assert_as_it_was("keras", lambda training, m=fixed: to_numpy(m(X, training=training)))


def test_a_keras_model_that_is_saved_now_resumes_exactly(tmp_path):
    model = keras_model()
    for shift in range(3):
        model(X + shift, training=True)
    model.save(tmp_path / "new.keras")
    resumed = keras.saving.load_model(tmp_path / "new.keras")
    for each in (model, resumed):
        each(X + 3, training=True)
    np.testing.assert_equal(resumed.get_weights(), model.get_weights())


def in_torch(module):
    return lambda training: module.train(training)(torch.tensor(X)).detach()


@each_kind
def test_a_pickled_torch_module(kind):
    assert_as_it_was(kind, in_torch(torch.load(FOLDER / "modules.pt", weights_only=False)[kind]))


@each_kind
def test_a_torch_state_loads_with_or_without_steering_on_either_side(kind, monkeypatch):
    state, module = torch.load(FOLDER / "states.pt")[kind], KINDS[kind](6, axis=-1)
    module(torch.tensor(X))
    module.load_state_dict(state)
    (assigned := KINDS[kind](6, axis=-1, device="meta")).load_state_dict(state, assign=True)
    pretrained = from_pretrained(KINDS[kind](6, axis=-1, device="meta"), state, monkeypatch)
    for each in (module, assigned, pretrained):
        assert_close(in_torch(each)(False), EXPECTED[kind], 1e-5)
        assert not each.running_steering.any()

    for each in (state, module.state_dict()):
        (fixed := KINDS[kind](6, momentum=0.1, shrinkage=0, axis=-1)).load_state_dict(each)
        assert list(fixed.state_dict()) == list(state)
        assert_as_it_was(kind, in_torch(fixed))


@pytest.mark.slow
def test_flax():
    import jax
    from flax import nnx, serialization

    from bwref.flax import BatchWhitening

    values = serialization.msgpack_restore((FOLDER / "flax.msgpack").read_bytes())
    nnx.update(default := BatchWhitening(6, rngs=nnx.Rngs(0)), values)
    assert_close(default(X, True), EXPECTED["flax"], 1e-5)

    graph, state = nnx.split(BatchWhitening(6, **AS_IT_WAS, rngs=nnx.Rngs(0)))
    assert set(state) == set(values)
    nnx.replace_by_pure_dict(state, jax.device_put(values))
    for module in (nnx.merge(graph, state), pickle.loads((FOLDER / "flax.pickle").read_bytes())):
        assert_as_it_was("flax", lambda training, m=module: m(X, not training))


def test_a_report():
    report = pickle.loads((FOLDER / "report.pickle").read_bytes())
    assert str(report) == (FOLDER / "report.txt").read_text("utf-8")
