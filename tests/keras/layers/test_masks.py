"""Masked positions take no part in the statistics, whatever they hold."""

import keras
import numpy as np
import pytest

from bwkeras import recalibrate
from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import (
    MODES,
    in_every_mode,
    randomize,
    run,
    statistics,
    stepper,
    to_numpy,
)
from tests.support.oracle import METHODS, assert_close


def assert_ignores_padding(rng, layer, mode, shape, mask_rank):
    axis, features = layer.axis, shape[layer.axis]
    x, dy = oracle.correlated(rng, shape, axis), rng.normal(size=shape)
    last = np.moveaxis(x, axis, -1)
    mask = rng.random(last.shape[:mask_rank]) < 0.7
    mask.flat[0] = False
    last[~mask] = np.nan
    unknown = tuple(n if i == axis % len(shape) else None for i, n in enumerate(shape))
    weights = randomize(layer, unknown, rng)
    train = stepper(layer, mode, shape=unknown)
    step = train(x, dy, mask)

    def kept(array):
        return np.moveaxis(array, axis, -1)[mask].reshape(-1, features)

    def loss(rows, gamma=weights["gamma"]):
        return np.sum(kept(dy) * oracle.layer(rows, gamma=gamma, **arguments))

    arguments = {"method": layer.method, "group_size": layer.group_size}
    assert_close(kept(step.y), oracle.layer(kept(x), **arguments, **weights), 1e-4)
    assert (np.moveaxis(step.y, axis, -1)[~mask] == weights["beta"]).all()
    assert not np.moveaxis(step.dx, axis, -1)[~mask].any()
    oracle.assert_gradient(kept(step.dx), loss, kept(x), 2e-4)
    oracle.assert_gradient(step.d_weights[0], lambda w: loss(kept(x), w), weights["gamma"], 1e-4)
    assert_close(step.d_weights[1], np.moveaxis(dy, axis, -1).reshape(-1, features).sum(0), 1e-5)

    # The statistics are those of the kept positions, and a wholly masked batch leaves them.
    before = statistics(layer)
    nothing = train(x, dy, np.zeros_like(mask))
    assert all(np.isfinite(array).all() for array in (nothing.y, nothing.dx, *nothing.d_weights))
    np.testing.assert_equal(statistics(layer), before)
    assert_close(run(layer, x, dy, MODES[0], training=False, mask=mask).y, step.y, 1e-4)


@in_every_mode("method", zip(METHODS), [["zca"], ["bn"]], deal=True)
def test_padded_sequences(rng, method, mode):
    layer = BatchWhitening(momentum=0, method=method, group_size=4)
    assert_ignores_padding(rng, layer, mode, (9, 7, 6), mask_rank=2)


RANKS = [
    ((40, 6), -1, 1, "scale_shift"),
    ((5, 4, 6, 3, 2), 2, 2, "scale_shift"),
    ((5, 4, 3, 6), -1, 2, "coloring"),
    ((5, 6, 4, 3), 1, 3, "scale_shift"),
]


@in_every_mode("shape, axis, mask_rank, recovery", RANKS, RANKS[2:], deal=True)
def test_other_ranks_and_axes(rng, shape, axis, mask_rank, recovery, mode):
    layer = BatchWhitening(axis, momentum=0, group_size=4, recovery=recovery)
    assert_ignores_padding(rng, layer, mode, shape, mask_rank)


def test_an_embedding_mask_is_used_and_passed_on(rng):
    keras.utils.set_random_seed(0)
    embedding = keras.layers.Embedding(9, 3, "normal", mask_zero=True)
    whitening = BatchWhitening(momentum=0, method="zca")
    layers = [keras.Input((None,), dtype="int32"), embedding, whitening]
    model = keras.Sequential([*layers, keras.layers.GlobalAveragePooling1D()])
    tokens = rng.integers(1, 9, size=(8, 6)) * (np.arange(6) <= np.arange(8)[:, None])
    whitened = np.zeros((8, 6, 3))
    whitened[tokens > 0] = oracle.layer(embedding.get_weights()[0][tokens[tokens > 0]], "zca")
    expected = whitened.sum(axis=1) / (tokens > 0).sum(axis=1, keepdims=True)
    assert_close(to_numpy(model(tokens, training=True)), expected, 1e-4)

    whitening.moving_mean.assign(np.ones(3))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(tokens, expected, verbose=0)
    assert_close(model.predict(tokens, verbose=0), expected, 1e-4)


@pytest.mark.parametrize("mask_shape", [(4, 6), (4, 5, 3)])
def test_a_mask_of_another_shape_is_named(mask_shape):
    mask = keras.ops.ones(mask_shape, "bool")
    with pytest.raises(ValueError, match=r"`mask.shape` must be \(4, 5\)"):
        BatchWhitening()(keras.ops.ones((4, 5, 3)), training=True, mask=mask)


@pytest.mark.parametrize("shape", [(8, 4, 4), (8, 4, 3)])
@pytest.mark.parametrize("use", ["training", "inference", "recalibrate"])
def test_a_mask_along_the_feature_axis_is_refused_whatever_the_lengths(rng, shape, use):
    norm = keras.layers.BatchNormalization if use == "recalibrate" else BatchWhitening
    model = keras.Sequential([keras.Input(shape[1:]), keras.layers.Masking(), norm(1, name="w")])
    x = rng.normal(size=shape).astype("float32")
    with pytest.raises(ValueError, match=r"mask that reaches 'w' .* hides single features"):
        recalibrate(model, x) if use == "recalibrate" else model(x, training=use == "training")
