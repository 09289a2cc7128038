"""Batches that break careless whitening code, and the right result for each.

Each check takes ``whiten(x, dy=None)``, which returns ``(y, dx)`` for one full group with
ε = `EPSILON`, the method's name, whether the backend has float64 to decompose in, and the
shrinkage: for a layer that is None, the method's default.

`CHECKS` run once for each implementation of the arithmetic, and `FOR_WRAPPERS` through each module
that only holds the variables.
"""

import numpy as np

from tests.support import oracle
from tests.support.oracle import DEFAULT, EXACT_METHODS, assert_close

EPSILON = 1e-5


def randn(*shape):
    return np.random.default_rng(0).normal(size=shape)


def total_variance(y):
    return np.var(y, axis=0, dtype=np.float64).sum()


def assert_bounded(x, y, dx, epsilon=EPSILON):
    """The results for ``x`` are finite, and neither blown up nor wiped out."""
    assert np.isfinite(y).all()
    assert np.isfinite(dx).all()
    assert np.var(y, axis=0, dtype=np.float64).max() <= 1.1
    # Exact whitening keeps at least the share of the strongest feature that ε leaves. Five
    # iterations on up to 64 features keep a fifth of that in the worst case.
    if strongest := np.var(x, axis=0, dtype=np.float64).max():
        assert total_variance(y) >= 0.15 * strongest / (strongest + max(epsilon, 1e-12))


def assert_keeps_the_variance(whiten, method, x, shrinkage):
    """For batches whose output is not unique, or not within float32's reach, but its size is."""
    y, dx = whiten(x)
    assert_bounded(x, y, dx)
    assert dx.any()
    expected = total_variance(oracle.whiten(x, method, epsilon=EPSILON, shrinkage=shrinkage))
    assert_close(total_variance(y), expected, 0.02)


def fewer_rows_than_features(whiten, method, wide, shrinkage=0):
    assert_keeps_the_variance(whiten, method, 100 * randn(32, 64), shrinkage)


def duplicated_columns(whiten, method, wide, shrinkage=0):
    for scale in (1, 100, 1e4):
        y, dx = whiten(x := scale * np.tile(randn(512, 4), 4))
        assert_bounded(x, y, dx)
        assert total_variance(y) > 3.9  # the four real directions are still there


def unequal_scales(whiten, method, wide, shrinkage=0):
    y, dx = whiten(x := randn(4096, 16) * np.geomspace(0.1, 1e4, 16))
    assert_bounded(x, y, dx)
    if wide and method in EXACT_METHODS:
        assert_close(oracle.covariance_of(y), np.eye(16), 1e-2)


def dead_channels(whiten, method, wide, shrinkage=0):
    x = randn(512, 16) * (np.arange(16) % 3 > 0)
    y, dx = whiten(x)
    assert_bounded(x, y, dx)
    expected = oracle.whiten(x, method, epsilon=EPSILON, shrinkage=shrinkage)
    assert_close(y, expected, 2e-3)


def constant_batch(whiten, method, wide, shrinkage=0):
    for value in (0, 0.1, -1e6 / 3):
        y, dx = whiten(np.full((512, 16), value))
        assert not y.any()
        assert np.isfinite(dx).all()


def tied_eigenvalues(whiten, method, wide, shrinkage=0):
    # Columns of a Hadamard matrix: their covariance is the identity without any rounding.
    rows, columns = np.arange(512)[:, None], np.arange(1, 17)
    x = (-1.0) ** sum((rows & columns) >> bit & 1 for bit in range(5))
    np.testing.assert_array_equal(oracle.covariance_of(x), np.eye(16))
    dy = randn(512, 16)
    y, dx = whiten(x, dy)
    assert_bounded(x, y, dx)
    if method != "pca":  # which has no derivative here
        loss = oracle.loss_near(x, dy, method, epsilon=EPSILON, shrinkage=shrinkage)
        oracle.assert_gradient(dx, loss, x, 1e-4)


def large_mean(whiten, method, wide, shrinkage=0):
    x = (randn(512, 16) * np.linspace(1, 2, 16) + 1e4).astype(np.float32)
    assert_close(
        whiten(x)[0],
        oracle.whiten(x - np.float32(1e4), method, epsilon=EPSILON, shrinkage=shrinkage),
        1e-4,
    )


def one_row(whiten, method, wide, shrinkage=0):
    y, dx = whiten(100 * randn(1, 16))
    assert not y.any()
    assert np.isfinite(dx).all()


def non_finite_entry(whiten, method, wide, shrinkage=0):
    for value in (np.nan, np.inf, -np.inf, 1e30):
        for row in (0, 7):
            x = randn(512, 16)
            x[row, 3] = value
            assert not np.isfinite(whiten(x)[0]).all()


def empty_batch(whiten, method, wide, shrinkage=0):
    y, dx = whiten(np.zeros((0, 16)))
    assert y.shape == dx.shape == (0, 16)


def extreme_magnitudes(whiten, method, wide, shrinkage=0):
    for scale in (1e-30, 1e-12, 1e12, 1e15):
        assert_keeps_the_variance(whiten, method, scale * randn(512, 16), shrinkage)
        singular = scale * np.tile(randn(512, 4), 4)
        assert_bounded(singular, *whiten(singular))


HARMLESS = [non_finite_entry, empty_batch]
"""The checks whose batches must leave moving statistics as they were."""

CHECKS = [
    fewer_rows_than_features,
    duplicated_columns,
    unequal_scales,
    dead_channels,
    constant_batch,
    tied_eigenvalues,
    large_mean,
    one_row,
    extreme_magnitudes,
    *HARMLESS,
]

FOR_WRAPPERS = [duplicated_columns, large_mean, one_row, *HARMLESS]
"""Those that a wrapper could spoil: by a cast, by a check of the shape, or by storing a state."""


FOR_FITTED = [
    fewer_rows_than_features,
    duplicated_columns,
    unequal_scales,
    dead_channels,
    constant_batch,
    large_mean,
]
"""Those for a layer that is first fitted to the batch. A fit refuses too few samples, and NaN."""


def for_traces(methods):
    """(method, check) where each new shape costs a compilation, so that few need another.

    To a method, one row looks like a constant batch, and an empty batch like one with a NaN.
    """
    pairs = [(method, check) for method in methods for check in CHECKS]
    return [(m, check) for m, check in pairs if m == DEFAULT or check not in (one_row, empty_batch)]


def assert_converges(whiten, iterations):
    """At condition number 1e4, ItN is ZCA from 20 iterations on. Before, weak directions lag."""
    eigenvalues = np.geomspace(1, 1e4, 16)
    x = oracle.with_spectrum(np.random.default_rng(0), 512, eigenvalues)
    expected = oracle.whiten(x, "zca", epsilon=EPSILON)
    if iterations < 20:
        # The literal iteration on matrices diverges here, so follow each direction's deviation.
        variances, directions = np.linalg.eigh(oracle.covariance_of(x))
        gains = np.sqrt(variances / variances.sum())
        for _ in range(iterations):
            gains *= (3 - gains**2) / 2
        expected = expected @ (directions * gains) @ directions.T
    y, dx = whiten(x)
    assert_bounded(x, y, dx)
    assert np.linalg.norm(y - expected, 2) / np.sqrt(512) < 1e-2
