"""The size and the accuracy of frozen layers that are not folded."""

import keras
import numpy as np
import pytest
from keras import layers
from sklearn.datasets import load_breast_cancer

from bwkeras import freeze, recalibrate
from bwkeras.layers import BatchWhitening, Whitening
from tests.keras.surgery.backends import also_on, cases
from tests.support import oracle
from tests.support.harness import to_numpy
from tests.support.networks import every_layer, kinds, predict, scramble, stack, whitening
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The frozen model has")


@pytest.mark.parametrize("offset", [0, 2e5])
@pytest.mark.parametrize(
    "policy", cases(["float32", "mixed_bfloat16", "mixed_float16"], tensorflow=[1])
)
@pytest.mark.parametrize("fitted", [True, False], ids=["Whitening", "BatchWhitening"])
@also_on("tensorflow")
def test_a_frozen_layer_is_as_accurate_as_the_one_it_replaces(fitted, policy, offset, tmp_path):
    x = load_breast_cancer().data
    x = (x / x.std(0) + offset if offset else x).astype("float32")
    layer = Whitening(dtype=policy) if fitted else BatchWhitening(method="cholesky", dtype=policy)
    model = stack((30,), layer)
    layer.adapt(x) if fitted else recalibrate(model, x, batch_size=len(x), verbose=False)
    freeze(model).save(tmp_path / "frozen.keras")
    y, expected = (
        to_numpy(m(x)) for m in (keras.saving.load_model(tmp_path / "frozen.keras"), model)
    )
    assert y.dtype == expected.dtype
    assert_close(
        y, expected, {"float32": 1e-4, "mixed_bfloat16": 2**-7, "mixed_float16": 2**-10}[policy]
    )


@pytest.mark.parametrize(
    ("shape", "axis", "features"),
    [((5, 5, 96), -1, 96), ((None, None, 70), -1, 70), ((70, 3, None), 1, 70), ((64,), -1, 64)],
    ids=str,
)
def test_a_block_diagonal_map_stays_one(shape, axis, features, rng, tmp_path):
    model = scramble(
        stack(shape, layers.ReLU(), whitening(group_size=16, axis=axis)(name="w")), rng
    )
    with pytest.warns(UserWarning, match=r"The frozen model has [\d,]+ parameters, \d+% more"):
        frozen = freeze(model)
    assert frozen.count_params() == features + sum(
        len(b) ** 2 for b in oracle.blocks(np.eye(features), 16)
    )
    assert frozen.layers[-1].name == "w"
    assert all(type(x).__module__.startswith("keras.") for x in every_layer(frozen))
    frozen.save(tmp_path / "frozen.keras")
    x = rng.normal(size=(2, *(n or 4 for n in shape))).astype("float32")
    assert_close(
        keras.saving.load_model(tmp_path / "frozen.keras").predict_on_batch(x).ravel(),
        predict(model, x),
        1e-5,
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_that_does_not_grow_freezes_without_a_word():
    assert kinds(freeze(stack((6,), layers.Dense(64), BatchWhitening()))) == ["Dense"]
