"""With nothing tuned, `fit` shows the default layer at least as well as it shows batch norm."""

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

import bwkeras
from bwkeras.layers import BatchWhitening
from tests.benchmarks.defaults import problems

pytestmark = pytest.mark.slow
CLASSES = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def trained(problem, norm, optimizer, epochs):
    keras.utils.set_random_seed(0)
    model = problem.network(norm)
    model.compile(optimizer, *(["mse"] if problem.is_regression else [CLASSES]))
    model.fit(*problem.train, epochs=epochs, verbose=0)
    return model


def accuracy(model, problem):
    x, y = problem.validation
    return np.mean(model.predict_on_batch(x).argmax(1) == y)


def before_and_after_recalibration(model, problem):
    before = accuracy(model, problem)
    bwkeras.recalibrate(model, problem.train[0], verbose=False)
    return before, accuracy(model, problem)


def test_a_regression_on_batches_of_32_has_a_slope_of_one():
    problem = problems.linear()
    x, y = problem.validation
    predictions = trained(problem, BatchWhitening, keras.optimizers.Adam(), 12).predict_on_batch(x)
    assert np.polyfit(y.ravel(), predictions.ravel(), 1)[0] == pytest.approx(1, abs=0.05)
    assert np.mean((predictions - y) ** 2) < 0.003


def test_a_resnet_shows_what_it_has_learned_while_its_weights_move():
    x, y = load_digits(return_X_y=True)
    x = np.float32(x.reshape(-1, 8, 8, 1) / 16)

    def network(norm):
        inputs = keras.Input((8, 8, 1))

        def normed(x):
            return norm()(keras.layers.Conv2D(32, 3, padding="same", use_bias=False)(x))

        stem = keras.ops.relu(normed(inputs))
        block = keras.ops.relu(stem + normed(keras.ops.relu(normed(stem))))
        pooled = keras.layers.GlobalAveragePooling2D()(block)
        return keras.Model(inputs, keras.layers.Dense(10)(pooled))

    problem = problems.Problem(network, (x[::2], y[::2]), (x[1::2], y[1::2]))
    model = trained(problem, BatchWhitening, keras.optimizers.AdamW(3e-3), 1)
    shown, real = before_and_after_recalibration(model, problem)
    assert shown > real - 0.06 > 0.6


def test_conv1d_on_waves_shows_what_it_has_learned():
    problem = problems.waves()
    model = trained(problem, BatchWhitening, keras.optimizers.Adam(), 16)
    shown, real = before_and_after_recalibration(model, problem)
    assert shown > real - 0.06 > 0.8


def test_diagnose_flags_a_lag_that_the_total_variance_hides():
    problem = problems.waves()
    model = trained(problem, lambda: BatchWhitening(momentum=0.9), keras.optimizers.Adam(), 16)
    report = bwkeras.diagnose(model, problem.train[0], batch_size=32)
    assert max(layer.variance_shift for layer in report.layers) < 1.2
    assert "statistics" in [layer.shift_cause for layer in report.layers]
    assert "`recalibrate`" in str(report)

    shown, real = before_and_after_recalibration(model, problem)
    assert shown < real
    report = bwkeras.diagnose(model, problem.train[0], batch_size=32)
    assert not any(layer.shift_cause for layer in report.layers)
