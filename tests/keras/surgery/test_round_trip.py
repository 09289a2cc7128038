"""`convert(data=...)` and then `freeze(to="batch_norm")` give back the model that went in."""

import keras
import numpy as np
import pytest
from keras import layers

from bwkeras import convert, freeze
from tests.support.networks import predict, scramble
from tests.support.oracle import assert_close

LINEAR = [
    lambda **given: layers.Dense(6, **given),
    lambda **given: layers.Conv1D(5, 2, padding="causal", **given),
    lambda **given: layers.Conv1DTranspose(7, 1, **given),
    lambda **given: layers.SeparableConv1D(6, 3, padding="same", **given),
]


def random_model(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    def flag(chance=0.75):
        return bool(rng.random() < chance)

    h = inputs = keras.Input((4, 3))
    for _ in range(pick(1, 2, 3)):
        linear = pick(*LINEAR)(use_bias=flag(), trainable=flag(), bias_regularizer=pick(None, "l1"))
        norm = layers.BatchNormalization(
            momentum=pick(0.5, 0.99, 1.0),
            epsilon=pick(1e-5, 1e-3, 0.1),
            center=flag(),
            scale=flag(),
            trainable=flag(),
            gamma_initializer=pick("ones", "zeros"),
            beta_initializer=pick("zeros", "ones"),
            moving_mean_initializer=pick("zeros", "ones"),
            moving_variance_initializer=pick("ones", "zeros"),
            gamma_regularizer=pick(None, "l2"),
            gamma_constraint=pick(None, "non_neg"),
        )
        block = [linear, *[layers.Identity()] * flag(0.2), norm, layers.ReLU()]
        for layer in [keras.Sequential(block)] if flag(0.3) else block:
            h = layer(h)
        if norm.scale and flag(0.3):
            norm.gamma.trainable = False
        if flag(0.2):
            linear.weights[0].trainable = False
    model = scramble(keras.Model(inputs, h), rng)
    for weight in model.weights:
        if weight.name == "gamma":  # Zero and negative scales are the hard ones.
            weight.assign(weight * rng.choice([1, 1, -1, 0], weight.shape).astype("float32"))
    return model


def described(model):
    """Each layer's class and settings, and each weight's name and flag."""
    leaves = [x for x in model._flatten_layers() if not isinstance(x, keras.Model)]
    leaves = [x for x in leaves if not isinstance(x, layers.InputLayer)]
    return [(type(x), x.get_config(), [(w.name, w.trainable) for w in x.weights]) for x in leaves]


@pytest.mark.parametrize("seed", range(20))
def test_a_round_trip_changes_nothing(seed, tmp_path):
    rng = np.random.default_rng(seed)
    model, x = random_model(rng), np.float32(rng.normal(size=(64, 4, 3)))
    settings = {"method": ["itn-cor", "zca", "cholesky"][seed % 3], "group_size": 4}
    converted = convert(model, data=x, verbose=False, **settings)
    converted.save(tmp_path / "converted.keras")
    loaded = keras.saving.load_model(tmp_path / "converted.keras")
    back = freeze(converted, to="batch_norm")
    assert described(back) == described(model)
    for each in (back, freeze(loaded, to="batch_norm")):
        np.testing.assert_equal(each.get_weights(), model.get_weights())

    # After training the weights differ, and the rest must not.
    back = freeze(scramble(converted, rng), to="batch_norm")
    assert described(back) == described(model)
    assert_close(predict(back, x), predict(converted, x), 1e-3)
