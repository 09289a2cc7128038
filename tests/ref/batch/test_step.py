"""The pure step, with no framework around it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import scipy.linalg

import bwref
from bwref import RunningState
from bwref._batch.steering import Steering
from bwref.internal import Replicas, Settings, namespace_of, step
from tests.support import oracle
from tests.support.oracle import METHODS, assert_close

XP = namespace_of(np.zeros(()))


def start():
    return RunningState(np.zeros(6), np.stack([np.eye(3)] * 2))


def on_replicas(function, shards):
    """``function(shard, replicas)`` in a thread for each shard, with a real exchange between."""
    barrier, posted = threading.Barrier(len(shards), timeout=30), [None] * len(shards)

    def run(index):
        def all_reduce(x):
            posted[index] = x
            barrier.wait()
            total = sum(posted)
            barrier.wait()
            return total

        return function(shards[index], Replicas(len(shards), all_reduce))

    with ThreadPoolExecutor(len(shards)) as pool:
        return list(pool.map(run, range(len(shards))))


@pytest.mark.parametrize("weight_shape", [(6,), (6, 6)])
@pytest.mark.parametrize("method", METHODS[1:])
def test_training_then_inference_changes_no_argument(rng, method, weight_shape):
    x, mask = oracle.correlated(rng, (20, 3, 6)), rng.random((20, 3)) < 0.8
    weight, bias, state = rng.normal(size=weight_shape), rng.normal(size=6), start()
    for array in (x, mask, weight, bias, *state):
        array.flags.writeable = False
    settings = Settings(method=method, group_size=3, momentum=0)
    y, state = step.train(XP, settings, x, weight, bias, state, mask)
    expected = np.tile(bias, (20, 3, 1))
    expected[mask] = oracle.whiten(x[mask], method, group_size=3, gamma=weight, beta=bias)
    assert_close(y, expected, 1e-10)
    assert_close(step.infer(XP, settings, x, weight, bias, state, mask), expected, 1e-10)


def test_it_is_a_function_that_jax_can_compile_and_differentiate(rng):
    x, dy = oracle.correlated(rng, (30, 6)), rng.normal(size=(30, 6))
    settings = Settings(method="itn", group_size=3)

    def loss(x, state):
        y, state = step.train(namespace_of(x), settings, x, None, None, state)
        return (y * dy).sum(), state

    dx, state = jax.jit(jax.grad(loss, has_aux=True))(x, start())
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, "itn", group_size=3), x, 1e-4)
    assert_close(state.mean, 0.1 * x.mean(0), 1e-5)


@pytest.mark.parametrize("mean", [0, 1e4, 1e6])
@pytest.mark.parametrize("cuts", [[15], [0, 1], [20, 20, 39]], ids=str)
def test_synchronized_replicas_whiten_the_joined_batch(rng, cuts, mean):
    near = oracle.correlated(rng, (40, 6)) + np.linspace(0, 3, 40)[:, None]
    x = (near + mean).astype("float32")
    near = x - np.float32(mean)  # exact
    settings = Settings(method="zca", group_size=3, momentum=0, synchronized=True)

    def train(shard, replicas):
        return step.train(XP, settings, shard, None, None, start(), None, replicas)

    ys, states = zip(*on_replicas(train, np.split(x, cuts)), strict=True)
    assert_close(np.concatenate(ys), oracle.whiten(near, "zca", group_size=3), 1e-5)
    blocks = oracle.blocks(oracle.covariance_of(near) + 1e-3 * np.eye(6), 3)
    assert_close(scipy.linalg.block_diag(*states[0].matrix), scipy.linalg.block_diag(*blocks), 1e-5)
    np.testing.assert_equal(states, [states[0]] * len(states))


@pytest.mark.parametrize(("synchronized", "samples"), [(True, 40), (False, 20)])
def test_replicas_steer_alike_and_remember_what_they_shrank_by(rng, synchronized, samples):
    batches = [each.astype("float32") for each in oracle.drifting(rng, [40] * 5, 6)]
    auto = {"momentum": "auto", "shrinkage": "auto"}
    settings = Settings(method="zca", group_size=3, synchronized=synchronized, **auto)

    def train(rows, replicas):
        state = bwref.SteeredState(*start(), np.zeros((7, 6), "float32"))
        for batch in batches:
            state = step.train(XP, settings, batch[rows], None, None, state, None, replicas)[1]
        return state

    first, second = on_replicas(train, [slice(15), slice(15, None)])
    np.testing.assert_equal(first, second)
    assert (Steering(*first.steering).usual_samples == samples).all()
    assert (Steering(*first.steering).weight > 0.5).all()
    if synchronized:
        expected = oracle.steered_average(batches, "zca", 3, shrinkage="auto")[-1]
        oracle.assert_state(first.mean, first.matrix, expected, 1e-4)


@pytest.mark.parametrize("value", [0.1, -1e6 / 3, 1e15 / 7])
@pytest.mark.parametrize("cuts", [[13], [0, 1, 8]], ids=str)
def test_a_constant_batch_on_replicas_gives_the_shift(value, cuts):
    settings = Settings(method="zca", group_size=3, synchronized=True)

    def train(shard, replicas):
        return step.train(XP, settings, shard, None, None, start(), None, replicas)[0]

    shards = np.split(np.full((47, 6), value, np.float32), cuts)
    assert not np.concatenate(on_replicas(train, shards)).any()
