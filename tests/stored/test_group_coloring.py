"""A stored layer with a coloring within groups opens, and remembers the norm that it replaced."""

import keras
import numpy as np
import pytest
import torch

import bwkeras
import bwref.torch
from tests.support.oracle import DATA, assert_close

FOLDER = DATA / "group_coloring"
SETTINGS = {"method": "zca", "group_size": 4, "recovery": "group_coloring"}
X, Y = np.load(FOLDER / "expected.npz").values()


def test_a_keras_file():
    model = keras.saving.load_model(FOLDER / "model.keras")
    assert_close(model.predict_on_batch(X), Y, 1e-5)
    longer = keras.Sequential([keras.Input((3,)), keras.layers.Dense(10), *model.layers])
    assert bwkeras.freeze(longer, to="batch_norm", check=False).layers[1].epsilon == 0.25


def test_a_pickled_torch_module_and_its_state():
    module = torch.load(FOLDER / "module.pt", weights_only=False)
    fresh = bwref.torch.BatchWhitening(10, **SETTINGS)
    fresh.load_state_dict(module.state_dict())
    for each in (module, fresh):
        assert_close(each.eval()(torch.tensor(X)).detach(), Y, 1e-5)
    longer = torch.nn.Sequential(torch.nn.Linear(3, 10), module)
    assert bwref.torch.freeze(longer, to="batch_norm")[1].eps == 0.25


@pytest.mark.slow
def test_a_flax_state():
    from flax import nnx, serialization

    from bwref.flax import BatchWhitening

    module = BatchWhitening(10, **SETTINGS, rngs=nnx.Rngs(0))
    nnx.update(module, serialization.msgpack_restore((FOLDER / "flax.msgpack").read_bytes()))
    assert_close(module(X, use_running_average=True), Y, 1e-5)
