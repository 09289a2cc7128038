"""The layout that a GPU gets, forced on a CPU. Half precision stays narrow in it under XLA."""

from functools import cache

import numpy as np
import pytest

from bwkeras.layers import BatchWhitening
from bwref import whiten_vjp
from tests.support import oracle
from tests.support.hard_inputs import CHECKS, EPSILON, assert_bounded, randn
from tests.support.harness import (
    BACKEND,
    MODES,
    native,
    randomize,
    run,
    statistics,
    stepper,
    to_numpy,
)
from tests.support.oracle import assert_close

MODE = {"tensorflow": "xla", "jax": "jit", "torch": "eager"}[BACKEND]
MIXED = ("mixed_bfloat16", "mixed_float16")

pytestmark = [
    pytest.mark.filterwarnings("ignore:A batch of"),
    *([] if MODE == "eager" else [pytest.mark.slow]),
]


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", "portable-accelerator")


def mode_of(policy):
    """Float32 is only the yardstick here, so it runs where it costs the least."""
    return MODES[0] if policy == "float32" else MODE


@cache
def traced(policy, features):
    layer = BatchWhitening(epsilon=EPSILON, dtype=policy)
    layer.build((None, features))
    return layer, stepper(layer, mode_of(policy), shape=(None, features))


def whitener(policy):
    def whiten(x, dy=None):
        layer, step = traced(policy, x.shape[1])
        y, dx, _ = step(x, dy)
        assert all(np.isfinite(statistic).all() for statistic in statistics(layer))
        return y.astype("float32"), dx.astype("float32")

    return whiten


def distance(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def rounded(x, policy):
    return x.astype(policy.removeprefix("mixed_")).astype("float64")


# These expect digits that bfloat16 lacks. JAX's tests run them in this layout, in float32.
DIGITS = ("dead_channels", "tied_eigenvalues", "large_mean")
HARD = [("mixed_bfloat16", check) for check in CHECKS if check.__name__ not in DIGITS]


@pytest.mark.parametrize(
    ("policy", "check"), HARD + [("float32", check) for check in CHECKS if BACKEND == "torch"]
)
def test_hard_input(policy, check):
    check(whitener(policy), "itn-cor", wide=BACKEND != "jax", shrinkage=None)


@pytest.mark.parametrize("policy", MIXED)
@pytest.mark.parametrize("data", ["dead channels", "a mean of 30", "the ends of float16"])
def test_half_precision_on_hard_inputs(policy, data):
    x = {
        "dead channels": randn(512, 16) * (np.arange(16) % 3 > 0),
        "a mean of 30": randn(512, 16) + 30,
        "the ends of float16": np.where(randn(512, 16) > 1, 6e4, -6e4),
    }[data]
    x = rounded(x, policy)
    y, dx = whitener(policy)(x)
    assert_bounded(x, y, dx)
    assert distance(y, oracle.layer(x, "itn-cor", epsilon=EPSILON)) < 0.01


@pytest.mark.parametrize(
    ("policy", "shape", "settings"),
    [
        ("mixed_bfloat16", (8, 14, 14, 128), {}),
        ("mixed_bfloat16", (600, 264), {"group_size": 32}),
        ("mixed_float16", (4, 24, 100), {"axis": 1, "group_size": 16}),
    ],
    ids=str,
)
def test_half_precision_is_within_two_percent(rng, policy, shape, settings):
    x = rounded(oracle.correlated(rng, shape, settings.get("axis", -1)) + 30, policy)
    dy = rounded(rng.normal(size=shape), policy)
    layer = BatchWhitening(dtype=policy, **settings)
    weights = randomize(layer, shape, rng)
    y, dx, d_weights = run(layer, x, dy, MODE)

    settings = {"group_size": 64, **settings}
    assert distance(y, oracle.layer(x, "itn-cor", **settings, **weights)) < 0.02
    full = BatchWhitening(**settings)
    full.build(shape)
    full.set_weights(layer.get_weights())
    expected = run(full, x, dy, mode_of("float32"))
    oracle.assert_gradient(
        expected.dx,
        oracle.loss_near(x, dy, "itn-cor", shrinkage=None, **settings, **weights),
        x,
        1e-3,
    )
    for pair in zip([dx, *d_weights], [expected.dx, *expected.d_weights], strict=True):
        assert distance(*pair) < 0.02


@pytest.mark.parametrize("mean", [0, 1])
def test_rounding_does_not_add_up_over_many_rows(rng, mean):
    # An error that all rows share hides in dx, and shows in the gradient of the weights before it.
    x, dy = (rounded(rng.normal(shift, size=(400_000, 16)), "bfloat16") for shift in (0, mean))
    _, dx, (d_gamma, _) = traced("mixed_bfloat16", 16)[1](x, dy)
    # In float64, since a float32 sum over so many rows would blur the yardstick.
    expected = whiten_vjp(np.float64(x), "itn-cor", epsilon=EPSILON)[1](np.float64(dy))
    before = np.maximum(x, 0).T
    assert distance(before @ dx.astype("float64"), before @ expected) < 0.02
    assert distance(d_gamma, np.sum(dy * oracle.layer(x, "itn-cor", epsilon=EPSILON), 0)) < 0.02


def test_a_mask_in_half_precision(rng):
    x, dy = (rounded(rng.normal(3, size=(40, 9, 16)), "bfloat16") for _ in range(2))
    mask = rng.random((40, 9)) < 0.7
    x[~mask] = np.nan
    y, dx, _ = run(BatchWhitening(epsilon=EPSILON, dtype="mixed_bfloat16"), x, dy, MODE, mask=mask)
    assert distance(y[mask], oracle.layer(x[mask], "itn-cor", epsilon=EPSILON)) < 0.02
    assert distance(dx[mask], whitener("float32")(x[mask], dy[mask])[1]) < 0.02
    assert not dx[~mask].any()


def test_second_derivatives_in_half_precision(rng):
    x, dy = (rounded(rng.normal(size=(64, 4)), "bfloat16") for _ in range(2))

    def gradients(policy):
        layer = BatchWhitening(iterations=2, dtype=policy)
        dtype = (
            "float32" if BACKEND == "torch" else layer.compute_dtype
        )  # NumPy's bfloat16 is foreign.
        layer.build(x.shape)
        found = native.penalty_gradients(layer, mode_of(policy), x.astype(dtype), dy.astype(dtype))
        return [to_numpy(each).astype("float64") for each in found]

    for pair in zip(gradients("mixed_bfloat16"), gradients("float32"), strict=True):
        assert_close(*pair, 0.03)


def test_an_unknown_layout_is_refused(monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", "gpu")
    with pytest.raises(ValueError, match=r"BWREF_KERNELS.*accelerator"):
        BatchWhitening()(randn(9, 2))
