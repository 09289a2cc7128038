"""The default layers treat features of any unit as batch norm does."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_wine

from bwkeras import layers
from tests.support import family, oracle
from tests.support.harness import BACKEND, MODES, run, to_numpy
from tests.support.oracle import assert_close

DEFAULTS = {
    layers.BatchWhitening: lambda x: oracle.layer(x, "itn-cor", epsilon=0),
    layers.InstanceWhitening: family.instance,
    layers.SwitchableWhitening: family.switchable,
}


@pytest.mark.parametrize("kind", DEFAULTS)
@settings(max_examples=5)
@given(rng=st.integers(0, 2**32 - 1).map(np.random.default_rng))
def test_rescaling_each_feature_changes_no_output(kind, rng):
    x, units = oracle.correlated(rng, (4, 60, 20)), 10 ** rng.uniform(1, 9, 20)
    layer = kind() if kind is layers.InstanceWhitening else kind(momentum=0)
    for training in (True, False):
        y = layer((x * units).astype("float32"), training=training)
        assert_close(to_numpy(y), DEFAULTS[kind](x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "rounding"), [("float16", 2**-9), ("bfloat16", 2**-6)])
def test_in_half_precision(rng, policy, rounding):
    layer = layers.BatchWhitening(dtype=f"mixed_{policy}")
    x = oracle.correlated(rng, (512, 16)) * np.geomspace(0.5, 4000, 16)
    x = np.asarray(x, layer.compute_dtype).astype(float)
    assert_close(run(layer, x, mode=MODES[0]).y, oracle.layer(x, "itn-cor"), rounding)


def one_large_column():
    x = np.random.default_rng(0).normal(size=(512, 8))
    return x * [1000, *[1] * 7], (x.sum(axis=1) > 0).astype(int)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="what is learned does not depend on the backend")
@pytest.mark.parametrize("data", [one_large_column, lambda: load_wine(return_X_y=True)])
def test_a_network_learns_from_a_raw_table(data):
    x, y = data()
    x, held_out = x.astype("float32"), np.arange(len(x)) % 4 == 0
    keras.utils.set_random_seed(0)
    dense = [keras.layers.Dense(32, "relu"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.BatchWhitening(), *dense])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    for _ in range(150):
        model.train_on_batch(x[~held_out], y[~held_out])
    assert np.mean(model.predict_on_batch(x[held_out]).argmax(axis=1) == y[held_out]) > 0.95
