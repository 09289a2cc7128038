"""The layer on batches that break careless whitening code."""

from functools import cache
from itertools import product

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bwkeras.layers import BatchWhitening
from tests.support import hard_inputs, oracle
from tests.support.hard_inputs import CHECKS, EPSILON, FOR_WRAPPERS, HARMLESS, assert_bounded, randn
from tests.support.harness import BACKEND, MODES, in_every_mode, run, statistics, stepper
from tests.support.oracle import DEFAULT, ESTIMATES, METHODS, TRACED_METHODS, assert_close
from tests.support.strategies import degenerate_batches

pytestmark = pytest.mark.filterwarnings("ignore:A batch of")

MIXED = ("mixed_bfloat16", "mixed_float16")

# XLA has solvers of its own. A graph runs the eager kernels, but with an unknown batch size.
METHODS_IN = {"eager": METHODS, "xla": TRACED_METHODS, "jit": TRACED_METHODS, "graph": [DEFAULT]}


def checks_in(mode):
    if BACKEND == "torch":  # whose arithmetic the tests of bwref cover
        return product([DEFAULT], FOR_WRAPPERS)
    return product(METHODS, CHECKS) if mode == "eager" else hard_inputs.for_traces(METHODS_IN[mode])


def in_mode(mode, *values):
    return pytest.param(*values, mode, marks=() if mode == "eager" else pytest.mark.slow)


@cache
def traced(method, mode, features, iterations=5):
    """A layer and its training step, shared between tests because tracing takes seconds."""
    layer = BatchWhitening(epsilon=EPSILON, method=method, iterations=iterations)
    layer.build((None, features))
    return layer, stepper(layer, mode, shape=(None, features))


def whitener(method, mode, iterations=5):
    def whiten(x, dy=None):
        layer, step = traced(method, mode, x.shape[1], iterations)
        y, dx, d_weights = step(x, dy)
        if np.isfinite(y).all():
            assert all(np.isfinite(gradient).all() for gradient in d_weights)
        assert all(np.isfinite(statistic).all() for statistic in statistics(layer))
        return y, dx

    return whiten


@pytest.mark.parametrize(
    ("method", "check", "mode"),
    [in_mode(mode, *each) for mode in MODES for each in checks_in(mode)],
)
def test_hard_input(method, check, mode):
    layer, _ = traced(method, mode, 16)
    before = statistics(layer)
    check(whitener(method, mode), method, wide=BACKEND != "jax", shrinkage=None)
    if check in HARMLESS:
        np.testing.assert_equal(statistics(layer), before)


@pytest.mark.parametrize(
    ("method", "mode"), [in_mode(mode, method) for mode in MODES for method in METHODS_IN[mode]]
)
@given(
    x=degenerate_batches(st.just(512), st.just(16)) | degenerate_batches(st.just(32), st.just(64))
)
def test_degenerate_batches(method, mode, x):
    assert_bounded(x, *whitener(method, mode)(x))


@pytest.mark.parametrize(
    ("method", "mode"),
    [in_mode(mode, method) for mode in MODES if mode != "graph" for method in ("zca", "pca")],
)
def test_singular_batches_of_very_unequal_scales(method, mode, rng):
    # Here a solver's errors, a share of the largest eigenvalue, are as large as the ridge.
    for _ in range(60):
        x = rng.normal(size=(32, 64)) * 10 ** rng.uniform(-6, 6, 64)
        assert_bounded(x, *whitener(method, mode)(x))


@in_every_mode("iterations", [[12], [20], [30]], [[20]], deal=True)
def test_itn_converges_to_zca(iterations, mode):
    hard_inputs.assert_converges(whitener("itn", mode, iterations), iterations)


def test_constant_batch_gives_the_shift():
    layer = BatchWhitening(beta_initializer=keras.initializers.Constant(2.5))
    np.testing.assert_array_equal(run(layer, np.full((9, 3), 7.7), mode=MODES[0]).y, 2.5)


@in_every_mode(
    "method, estimate",
    product(METHODS, ESTIMATES),
    [("zca", "covariance"), ("cholesky", "covariance"), (DEFAULT, "whitening")],
    deal=True,
)
def test_inference_after_singular_batches_is_bounded(method, estimate, mode):
    layer = BatchWhitening(momentum=0.1, epsilon=EPSILON, method=method, estimate=estimate)
    x, train = 1e4 * np.tile(randn(512, 4), 4).astype("float32"), stepper(layer, mode)
    for _ in range(16):  # until the initial identity is far below rounding
        train(x)
    assert_bounded(x, *run(layer, x, mode=mode, training=False)[:2])


@in_every_mode(
    "method, policy",
    product(METHODS, MIXED),
    list(zip(["zca", DEFAULT], MIXED, strict=True)),
    deal=True,
)
def test_mixed_precision(method, policy, mode):
    half = policy.removeprefix("mixed_")
    x = (100 * randn(64, 16) * np.linspace(1, 3, 16)).astype(half)  # its squares overflow float16
    dy = np.random.default_rng(2).normal(size=x.shape).astype(half).astype("float32")
    layer = BatchWhitening(momentum=0, method=method, dtype=policy)
    y, dx, _ = run(layer, x, dy, mode)
    assert y.dtype.name == dx.dtype.name == half
    assert {weight.dtype for weight in layer.weights} == {"float32"}

    x, rounding = x.astype("float64"), 2**-10 if half == "float16" else 2**-7
    assert_close(y, oracle.layer(x, method), rounding)
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, method, shrinkage=None), x, rounding)
    assert_close(layer.moving_mean.numpy(), x.mean(0), 1e-5)
