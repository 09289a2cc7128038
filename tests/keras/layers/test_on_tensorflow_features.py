"""What ``BatchNormalization`` survives in TensorFlow, every method survives."""

import copy
import tempfile

import keras
import pytest
import tensorflow as tf

from tests.support import features
from tests.support.feature_oracle import DY, V, X, each_traced

pytestmark = pytest.mark.slow
FEATURES = []
feature = FEATURES.append


def training(layer):
    return lambda x: layer(x, training=True)


def first_order(function):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return {"y": y, "dx": tape.gradient(y, x, tf.constant(DY))}


def second_order(function):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = function(x)
        slope = tf.reduce_sum(inner.gradient(y, x, tf.constant(DY)) * V)
    return {"slope": slope, "curvature": tf.reduce_sum(tape.gradient(slope, x) * V)}


def saved_and_loaded(layer, **options):
    module = tf.Module()
    module.held = [weight.value for weight in layer.weights]
    module.step = tf.function(
        training(layer), input_signature=[tf.TensorSpec((None, 4))], autograph=False
    )
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, options=tf.saved_model.SaveOptions(**options))
        return tf.saved_model.load(folder)


@feature
def nested_tapes_around_a_function(layer):
    return second_order(tf.function(training(layer), autograph=False))


@feature
def saved_without_custom_gradients(layer):
    loaded = saved_and_loaded(layer, experimental_custom_gradients=False)
    return first_order(loaded.step) | second_order(loaded.step)


@feature
def saved_with_custom_gradients(layer):
    loaded = saved_and_loaded(layer)
    return first_order(loaded.step)


@feature
def a_loop_in_a_graph(layer):
    return first_order(
        tf.function(lambda x: tf.map_fn(training(layer), x[None])[0], autograph=False)
    )


@feature
def rematerialization(layer):
    return first_order(keras.remat(training(layer)))


@feature
def forward_mode(layer):
    with tf.autodiff.ForwardAccumulator(x := tf.constant(X), tf.constant(V)) as accumulator:
        loss = tf.reduce_sum(layer(x, training=True) * DY)
    return {"slope": accumulator.jvp(loss)}


@feature
def checked_numerics(layer):
    tf.debugging.enable_check_numerics()
    try:
        return first_order(training(layer))
    finally:
        tf.debugging.disable_check_numerics()


@feature
def a_deep_copy(layer):
    return {"y": copy.deepcopy(layer)(X)}


@each_traced(
    FEATURES, by_method=["saved_without_custom_gradients", "forward_mode", "checked_numerics"]
)
def test_feature(feature, norm):
    features.check(norm, feature(features.build(norm)))
