"""Models saved by earlier releases, on each backend, open with the same predictions.

Never rewrite these files: a change that breaks them would break users' files too.
"""

import keras
import numpy as np
import pytest

import bwkeras  # noqa: F401
from tests.oracle import DATA, ESTIMATES, assert_close

MODELS = DATA / "models"


@pytest.mark.parametrize("recovery", ["scale_shift", "coloring"])
@pytest.mark.parametrize("estimate", ESTIMATES)
def test_stored_model_predicts_and_trains(estimate, recovery):
    name = f"{estimate}-{recovery}"
    with np.load(MODELS / "predictions.npz") as file:
        x, expected = file["x"], file[name]
    model = keras.saving.load_model(MODELS / f"{name}.keras")
    assert_close(model.predict_on_batch(x), expected, 1e-5)

    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
    assert np.isfinite(model.train_on_batch(x, expected))
