"""The layer's outputs, gradients and moving statistics against independent oracles."""

from itertools import cycle, product

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import block_diag

from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import (
    BACKEND,
    MODES,
    float64,
    in_every_mode,
    randomize,
    run,
    statistics,
    stepper,
    to_numpy,
)
from tests.support.oracle import DEFAULT, ESTIMATES, METHODS, TRACED_METHODS, assert_close

RECOVERIES = ("scale_shift", "coloring")
FROZEN = ("training=False", "trainable=False")
RECORDED = ("zca", "cholesky", "itn")


def assert_matches_oracle(step, x, dy, weights, tolerance, **arguments):
    def loss(x=x, **changed):
        return np.sum(dy * oracle.layer(x, **arguments, **{**weights, **changed}))

    assert_close(step.y, oracle.layer(x, **arguments, **weights), tolerance)
    oracle.assert_gradient(step.dx, loss, x, tolerance)
    for name, gradient in zip(weights, step.d_weights, strict=True):
        oracle.assert_gradient(gradient, lambda w, n=name: loss(**{n: w}), weights[name], tolerance)


@in_every_mode(
    "method, estimate",
    product(RECORDED, ESTIMATES),
    list(zip(RECORDED, cycle(ESTIMATES))),
    deal=True,
)
def test_authors_layers(method, estimate, mode):
    reference = oracle.authors()
    names = ("group_size", "epsilon", "momentum", "iterations")
    layer = BatchWhitening(method=method, estimate=estimate, **{n: reference[n] for n in names})
    train = stepper(layer, mode)
    first, *_ = [train(batch, reference["dy"]) for batch in reference["batches"]]
    assert_close(first.y, reference[f"{method}_y"], 2e-4)
    assert_close(first.dx, reference[f"{method}_dx"], 2e-4)
    inferred = run(layer, reference["held_out"], mode=mode, training=False).y
    assert_close(inferred, reference[f"{method}_{estimate}_inference"], 2e-4)


def test_authors_pca_up_to_sign():
    reference, layer = oracle.authors(), BatchWhitening(method="pca", group_size=4)
    y = run(layer, reference["batches"][0], mode=MODES[0]).y
    assert_close(y * np.sign(np.sum(y * reference["pca_y"], axis=0)), reference["pca_y"], 2e-4)


@in_every_mode(
    "method, estimate, recovery",
    [
        *product(METHODS, ESTIMATES, RECOVERIES),
        *product(METHODS, ["whitening"], ["group_coloring"]),
    ],
    # Each method derives G from Σ at inference. An averaged G is applied alike for them all.
    [
        *zip(TRACED_METHODS[::-1], cycle(["covariance"]), cycle(RECOVERIES)),
        ("zca", "whitening", "coloring"),
        (DEFAULT, "covariance", "group_coloring"),
    ],
    deal=True,
    quick=1,
)
def test_every_combination(rng, method, estimate, recovery, mode):
    x, dy = oracle.correlated(rng, (48, 10)), rng.normal(size=(48, 10)) + 0.5
    layer = BatchWhitening(
        momentum=0, method=method, estimate=estimate, recovery=recovery, group_size=4
    )
    weights = randomize(layer, x.shape, rng)
    trained = run(layer, x, dy, mode, shape=(None, 10))
    assert_matches_oracle(trained, x, dy, weights, 2e-4, method=method, group_size=4)

    # At momentum 0, inference repeats the training output. It is affine, with the same weights.
    inferred = run(layer, x, dy, mode, training=False, shape=(None, 10))
    assert_close(inferred.y, trained.y, 1e-5)
    assert np.sum(inferred.dx * (x - x.mean(0))) == pytest.approx(
        np.sum(dy * (trained.y - weights["beta"])), rel=1e-3
    )
    for ours, theirs in zip(inferred.d_weights, trained.d_weights, strict=True):
        assert_close(ours, theirs, 1e-4)


SHAPES = [
    ((300, 70), -1, 16, "scale_shift"),
    ((100, 1100), -1, 16, "scale_shift"),
    ((90, 37), -1, 3, "scale_shift"),
    ((6, 9, 5), 1, 4, "coloring"),
    ((5, 6, 7, 40), -1, 16, "scale_shift"),
    ((5, 40, 6, 7), 1, 16, "scale_shift"),
    ((40, 40, 1, 2), 1, 16, "scale_shift"),
    ((4, 3, 6, 5, 2), 2, None, "scale_shift"),
    ((4, 6, 3, 5, 2), 1, 4, "coloring"),
    ((3, 30), 0, 2, "scale_shift"),
]


# One for each layout: pieces, a stack, shared slabs, planes, and rows copied out of planes.
@in_every_mode("shape, axis, group_size, recovery", SHAPES, [SHAPES[i] for i in (0, 1, 2, 5, 8)])
def test_shapes(rng, shape, axis, group_size, recovery, mode):
    x, dy = oracle.correlated(rng, shape, axis), rng.normal(size=shape)
    unknown = tuple(n if i == axis % len(shape) else None for i, n in enumerate(shape))
    layer = BatchWhitening(axis, group_size=group_size, iterations=2, recovery=recovery)
    weights = randomize(layer, unknown, rng)
    arguments = {"method": DEFAULT, "axis": axis, "group_size": group_size, "iterations": 2}
    # Only TensorFlow traces for unknown lengths, and XLA fills them in before it compiles.
    step = run(layer, x, dy, mode, shape=unknown)
    assert_matches_oracle(step, x, dy, weights, 1e-4, **arguments)


@in_every_mode("method", zip(METHODS), [["bn"], ["zca"]], deal=True)
def test_channels_first_with_unknown_sizes(rng, method, mode):
    x, dy = oracle.correlated(rng, (4, 7, 5, 6), 1), rng.normal(size=(4, 7, 5, 6))
    layer = BatchWhitening(1, momentum=0, method=method, group_size=4)
    weights = randomize(layer, unknown := (None, 7, None, None), rng)
    step = run(layer, x, dy, mode, shape=unknown)
    assert_matches_oracle(step, x, dy, weights, 1e-4, method=method, axis=1, group_size=4)

    rows, (mean, stack) = np.moveaxis(x, 1, -1).reshape(-1, 7), statistics(layer)
    blocks = oracle.covariances(rows, stack.shape[-1], shrinkage=oracle.default_shrinkage(method))
    assert_close(mean, rows.mean(0), 1e-5)
    assert_close(block_diag(*stack)[:7, :7], block_diag(*blocks), 1e-5)


@in_every_mode(
    "recovery, center, scale",
    [(recovery, *each) for recovery in RECOVERIES for each in [(0, 0), (1, 0), (0, 1)]],
    [("scale_shift", 1, 0), ("coloring", 0, 1)],
    deal=True,
)
def test_partial_recovery(rng, recovery, center, scale, mode):
    x, dy = oracle.correlated(rng, (30, 5)), rng.normal(size=(30, 5))
    layer = BatchWhitening(center=bool(center), scale=bool(scale), method="zca", recovery=recovery)
    weights = randomize(layer, x.shape, rng)
    assert list(weights) == ["gamma"] * scale + ["beta"] * center
    assert_matches_oracle(run(layer, x, dy, mode), x, dy, weights, 1e-4, method="zca")


@pytest.mark.slow
@settings(max_examples=2 if BACKEND == "jax" else 8)  # JAX compiles each example.
@given(seed=st.integers(0, 2**32 - 1), axis=st.sampled_from([1, -1]), features=st.integers(1, 70))
def test_bn_equals_batch_normalization(seed, axis, features):
    rng = np.random.default_rng(seed)
    x = oracle.correlated(rng, (8, features, 5) if axis == 1 else (8, 5, features), axis)
    ours, theirs = BatchWhitening(axis, method="bn"), keras.layers.BatchNormalization(axis, 0.9)
    weights = randomize(ours, x.shape, rng)
    theirs.build(x.shape)
    theirs.set_weights([*weights.values(), *theirs.get_weights()[2:]])
    step, expected = (run(layer, x, mode=MODES[0]) for layer in (ours, theirs))
    assert_close(step.y, expected.y, 2e-5)
    assert_close(step.dx, expected.dx, 2e-5)
    assert_close(step.d_weights, expected.d_weights, 2e-5)
    assert_close(ours.moving_mean.numpy(), theirs.moving_mean.numpy(), 2e-5)
    variance = ours.moving_covariance.numpy().ravel() - 0.1 * ours.epsilon
    assert_close(variance, theirs.moving_variance.numpy(), 2e-5)


# Under XLA, PCA and ZCA have solvers of their own, whose stopping rules depend on the dtype.
@in_every_mode("method", zip(METHODS), [["pca"], [DEFAULT], ["zca"]], deal=True)
def test_float64_policy(rng, method, mode):
    x, dy = oracle.correlated(rng, (30, 6)), rng.normal(size=(30, 6))
    with float64():
        layer = BatchWhitening(epsilon=0.1, method=method, group_size=4, dtype="float64")
        weights = randomize(layer, x.shape, rng)
        step = run(layer, x, dy, mode)
        mean, _ = statistics(layer)
    assert step.y.dtype == step.dx.dtype == mean.dtype == np.float64
    assert_close(mean, 0.1 * x.mean(0), 1e-14)
    assert_matches_oracle(step, x, dy, weights, 1e-9, method=method, group_size=4, epsilon=0.1)


@in_every_mode(
    "method, how",
    product(METHODS, FROZEN),
    list(zip(["zca", DEFAULT], FROZEN, strict=True)),
    deal=True,
)
def test_frozen_layer_uses_and_keeps_its_statistics(rng, method, how, mode):
    seen, x, dy = (oracle.correlated(rng, (40, 4)) for _ in range(3))
    layer = BatchWhitening(momentum=0, method=method)
    run(layer, seen, mode=MODES[0])
    before = statistics(layer)
    layer.trainable = how != "trainable=False"
    step = run(layer, x, dy, mode, training=how != "training=False")
    [covariance] = oracle.covariances(seen, shrinkage=oracle.default_shrinkage(method))
    matrix = oracle.whitening_matrix(covariance, method)
    assert_close(step.y, (x - seen.mean(0)) @ matrix.T, 1e-4)
    assert_close(step.dx, dy @ matrix, 1e-4)
    np.testing.assert_equal(statistics(layer), before)


def test_both_calls_of_a_shared_layer_update_it(rng, mode):
    left, right = oracle.correlated(rng, (30, 3)), 5 + oracle.correlated(rng, (30, 3))
    layer, pair = BatchWhitening(momentum=0.9), keras.Input((2, 3))
    siamese = keras.Model(pair, keras.ops.stack([layer(pair[:, i]) for i in (0, 1)], axis=1))
    step = run(siamese, np.stack([left, right], axis=1), mode=mode)
    assert_close(step.y, np.stack([oracle.layer(x, DEFAULT) for x in (left, right)], axis=1), 1e-4)
    orders = [0.09 * a.mean(0) + 0.1 * b.mean(0) for a, b in [(left, right), (right, left)]]
    assert any(np.allclose(layer.moving_mean.numpy(), mean, atol=1e-5) for mean in orders)


def test_the_default_average_follows_its_rule_on_batches_of_any_size(rng, mode):
    layer, batches = BatchWhitening(group_size=4), oracle.drifting(rng, [24] * 6 + [5, 24], 10)
    train = stepper(layer, mode, shape=(None, 10))
    for batch in batches:
        assert_close(train(batch).y, oracle.layer(batch, group_size=4), 1e-4)
    expected = oracle.steered_average(batches, DEFAULT, 4, shrinkage="auto")[-1]
    oracle.assert_state(*statistics(layer), expected, 1e-4)


def test_auto_cannot_be_assigned_to_a_layer_that_was_built_without(rng):
    (layer := BatchWhitening(momentum=0.9, shrinkage=0)).build((None, 3))
    layer.momentum = "auto"
    with pytest.raises(ValueError, match="Give 'auto' to the constructor"):
        layer(np.ones((20, 3), "float32"), training=True)


@pytest.mark.parametrize("method", ["bn", "pca", "zca", "cholesky"])
def test_untrained_layer_passes_its_input(rng, method):
    x = rng.normal(size=(3, 6)).astype("float32")
    assert_close(to_numpy(BatchWhitening(method=method, group_size=4)(x)), x, 1e-6)
