"""The model, the norms and the loop, against NumPy."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

from bwkeras._experiments.datasets import Dataset, Examples
from bwkeras._experiments.datasets.feeds import InMemory, input_scaling, order
from bwkeras._experiments.training.norms import NormSpec
from bwkeras._experiments.training.sgd import Regimen, train
from bwkeras.models import mlp


def dense_weights(model):
    return [layer.get_weights() for layer in model.layers if isinstance(layer, keras.layers.Dense)]


def blobs(count):
    rng = np.random.default_rng(0)
    y = np.arange(count, dtype=np.int32) % 3
    x = rng.normal(size=(count, 5)) + np.eye(3, 5)[y]
    return Dataset("blobs", "blobs", Examples(x, y), Examples(x[:25], y[:25]), [0, 1, 2], ())


@pytest.mark.parametrize(
    ("text", "method", "group_size", "epsilon"),
    [
        ("ZCA-16", "zca", 16, 1e-3),
        ("pca", "pca", None, 1e-3),
        ("cd-8", "cholesky", 8, 1e-3),
        ("Cholesky", "cholesky", None, 1e-3),
        ("IterNorm-64", "itn", 64, 1e-5),
        ("itn", "itn", None, 1e-5),
        ("itn-cor", "itn-cor", None, 1e-5),
        ("ItN-cor-16", "itn-cor", 16, 1e-5),
        ("zca-cor-16", "zca-cor", 16, 1e-3),
        ("pca-cor", "pca-cor", None, 1e-3),
    ],
)
def test_norms_follow_the_recipe(text, method, group_size, epsilon):
    config = NormSpec.parse(text).layer().get_config()
    expected = {"method": method, "group_size": group_size, "epsilon": epsilon}
    expected |= {"momentum": 0.9, "center": False, "scale": False, "iterations": 5}
    assert {key: config[key] for key in expected} == expected


def test_the_baseline_is_the_keras_layer():
    layer = NormSpec.parse("BN").layer()
    assert type(layer) is keras.layers.BatchNormalization
    assert (layer.momentum, layer.epsilon, layer.center, layer.scale) == (0.9, 1e-5, False, False)


def test_mlp_has_the_shapes_and_initial_scale_of_the_paper():
    weights = dense_weights(mlp((28, 28), 10, NormSpec.parse("bn").layer, seed=0))
    assert [kernel.shape for kernel, _ in weights] == [(784, 256), *[(256, 256)] * 3, (256, 10)]
    for kernel, bias in weights:
        bound = len(kernel) ** -0.5
        assert kernel.std() == pytest.approx(bound / np.sqrt(3), rel=0.05)
        assert np.abs(kernel).max() <= bound
        assert bound / 2 < np.abs(bias).max() <= bound
    assert not np.array_equal(weights[1][0], weights[2][0])


def test_initial_weights_depend_on_the_seed_and_not_on_the_norm():
    def initial(norm, seed):
        model = mlp((6,), 3, NormSpec.parse(norm).layer, width=8, seed=seed)
        return np.concatenate([array.ravel() for pair in dense_weights(model) for array in pair])

    assert_array_equal(initial("bn", 1), initial("zca-4", 1))
    assert not np.array_equal(initial("bn", 1), initial("bn", 2))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.array([[0, 51], [255, 102]], np.uint8), [[-1, -0.6], [1, -0.2]]),
        (np.array([[[0.0, 4]], [[16, 8]]]), [[[-1, -0.5]], [[1, 0]]]),
        (np.array([[1e-9, 5, 300], [3e-9, 5, 100]]), [[-1, 0, 1], [1, 0, -1]]),
        (np.array([[-100], [100]], np.int8), [[-1], [1]]),
        (np.array([[True], [False]]), [[1], [-1]]),
    ],
)
def test_input_scaling(x, expected):
    scaled = input_scaling(x)(x.astype(np.float32))
    assert_allclose(keras.ops.convert_to_numpy(scaled), expected, atol=1e-6)


def test_batches_are_full_distinct_and_seeded():
    first, later, reseeded, again = (order(33, 4, 8, *x) for x in [(0, 1), (0, 2), (1, 1), (0, 1)])
    assert first.shape == (4, 8)
    assert len(np.unique(first)) == 32
    assert_array_equal(first, again)
    assert not np.array_equal(first, later)
    assert not np.array_equal(first, reseeded)


def test_history_equals_softmax_regression_in_numpy():
    data, settings = blobs(50), Regimen(epochs=3, batch_size=16, learning_rate=0.5, seed=4)
    model = mlp((5,), 3, keras.layers.Identity, depth=0, seed=0)
    [(kernel, bias)] = dense_weights(model)
    history = train(model, InMemory(data), settings, "linear")
    assert [epoch["epoch"] for epoch in history.epochs] == [1, 2, 3]
    for epoch in history.epochs:
        losses, errors = [], []
        for indices in order(50, 3, 16, 4, epoch["epoch"]):
            x, y = data.train.x[indices], data.train.y[indices]
            log_p = log_softmax(x @ kernel + bias, axis=1)
            losses.append(-log_p[np.arange(16), y].mean())
            errors.append(np.mean(log_p.argmax(axis=1) != y))
            gradient = (np.exp(log_p) - np.eye(3)[y]) / 16
            kernel, bias = kernel - 0.5 * x.T @ gradient, bias - 0.5 * gradient.sum(axis=0)
        accuracy = np.mean((data.test.x @ kernel + bias).argmax(axis=1) == data.test.y)
        assert epoch["train_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
        assert epoch["train_error"] == pytest.approx(np.mean(errors))
        assert epoch["test_accuracy"] == pytest.approx(accuracy)


def test_an_overflowed_variance_is_divergence_though_the_loss_is_finite():
    model = mlp((5,), 3, NormSpec.parse("bn").layer, width=4, depth=1, seed=0)
    model.layers[1].kernel.assign(1e25 * model.layers[1].kernel)
    history = train(model, InMemory(blobs(32)), Regimen(2, 32, 1.0, 0), "bn")
    assert (history.diverged_in_epoch, history.epochs) == (1, [])
