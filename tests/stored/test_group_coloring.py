"""A stored layer with a coloring within groups opens, and remembers the norm that it replaced."""

import keras
import numpy as np

import bwkeras
from tests.support.oracle import DATA, assert_close

FOLDER = DATA / "group_coloring"
X, Y = np.load(FOLDER / "expected.npz").values()


def test_a_keras_file():
    model = keras.saving.load_model(FOLDER / "model.keras")
    assert_close(model.predict_on_batch(X), Y, 1e-5)
    longer = keras.Sequential([keras.Input((3,)), keras.layers.Dense(10), *model.layers])
    assert bwkeras.freeze(longer, to="batch_norm", check=False).layers[1].epsilon == 0.25
