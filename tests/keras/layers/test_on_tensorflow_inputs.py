"""What only TensorFlow gives a layer: ragged and sparse tensors, and unknown lengths."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bwkeras
from bwkeras import layers
from tests.support import fitted_oracle, oracle
from tests.support.oracle import assert_close


@pytest.fixture
def values(rng):
    return np.float32(oracle.correlated(rng, (30, 4)))


def ragged(values):
    return tf.RaggedTensor.from_row_lengths(values, [7, 0, 20, 3])


@pytest.mark.parametrize("axis", [-1, 2])
def test_batch_whitening_runs_on_the_values(values, axis):
    layer = layers.BatchWhitening(axis, momentum=0, method="zca")
    spec = tf.RaggedTensorSpec((None, None, 4), ragged_rank=1)
    for training in (True, False):
        y = tf.function(layer)(ragged(values), training=training)
        assert spec.is_compatible_with(y)
        assert y.row_lengths().numpy().tolist() == [7, 0, 20, 3]
        assert_close(y.flat_values, oracle.whiten(values, "zca"), 1e-5)


def test_a_converted_model_trains_on_ragged_data(values):
    inputs = keras.Input((None, 4), ragged=True)
    model = keras.Model(inputs, keras.layers.BatchNormalization(momentum=0.5)(inputs))
    new = bwkeras.convert(model, method="zca")
    assert_close(new(ragged(values), training=True).flat_values, oracle.whiten(values, "zca"), 1e-5)


def test_a_fitted_layer_and_uout_run_on_the_values(values):
    layer = layers.Whitening()
    layer.adapt(ragged(values))
    assert_close(
        layer(ragged(values)).flat_values, fitted_oracle.whiten(values, values, "zca"), 1e-5
    )
    ratios = layers.Uout(0.1)(ragged(values), training=True).flat_values / values
    assert 0.9 <= np.min(ratios) < 0.95 < 1.05 < np.max(ratios) <= 1.1


def test_the_rest_is_refused_by_its_cause(values):
    for layer in (
        layers.InstanceWhitening(),
        layers.GroupWhitening(2),
        layers.SwitchableWhitening(),
    ):
        with pytest.raises(TypeError, match="takes no ragged tensor"):
            layer(ragged(values))
    with pytest.raises(TypeError, match="takes no sparse tensor"):
        layers.BatchWhitening()(tf.sparse.from_dense(values))


@pytest.mark.parametrize(
    "make", [layers.BatchWhitening, layers.InstanceWhitening, layers.SwitchableWhitening]
)
def test_a_built_layer_takes_an_unknown_number_of_features(values, make):
    x, layer = values.reshape(3, 10, 4), make()
    expected = layer(x, training=True)
    step = tf.function(
        lambda x: layer(x, training=True), input_signature=[tf.TensorSpec((None, None, None))]
    )
    assert_close(step(x), expected, 1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"expected shape \[\?,\?,4\]"):
        step(x[..., :2])
