"""The spectrum of a batch, merged moments, and the diversity of a sequence."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import bwref
from tests.support import oracle
from tests.support.fitted_oracle import principal, units
from tests.support.oracle import assert_close


def test_spectrum_of_known_data(xp, rng):
    x = oracle.with_spectrum(rng, 60, [1e-4, 9.0, 2.0]) + 100
    maps = xp.asarray(x.reshape(6, 10, 3).transpose(0, 2, 1))
    np.testing.assert_allclose(bwref.spectrum(maps, axis=1), [9, 2, 1e-4], rtol=1e-8)
    assert bwref.condition_number(maps, axis=1) == pytest.approx(9e4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_spectrum_counts_the_rank(rng, dtype):
    x = (rng.normal(size=(200, 3)) @ rng.normal(size=(3, 8))).astype(dtype)
    assert np.count_nonzero(bwref.spectrum(x)) == 3
    assert bwref.spectrum(x).dtype == dtype
    assert bwref.condition_number(x) == bwref.condition_number(np.ones((5, 2))) == np.inf


@pytest.mark.parametrize("convert", [np.float64, np.float32, jnp.asarray])
def test_spectrum_in_any_units(rng, convert):
    for _ in range(5):
        x = oracle.correlated(rng, (200, 30)) * units(rng, 30)
        expected = principal(convert(x))[0] ** 2
        np.testing.assert_allclose(bwref.spectrum(convert(x)), expected, 1e-4)
        assert bwref.condition_number(convert(x)) == pytest.approx(expected[0] / expected[-1], 1e-4)
        x[:, 0], x[:, 1] = 3 * x[:, 2], 1e9 + 64 * (np.arange(200) % 2) * 2.0**-29
        assert np.count_nonzero(bwref.spectrum(convert(x))) == 28


def test_spectrum_refuses_nan_and_too_many_features():
    with pytest.raises(ValueError, match=r"`x` must be finite.*x\[1\]"):
        bwref.spectrum([[1, 2], [3, np.nan]])
    with pytest.raises(ValueError, match=r"`x.shape` must be .* at most 268,435,456 entries"):
        bwref.spectrum(np.ones((2, 20_000)))


@pytest.mark.parametrize("cut", [0, 1, 17])
def test_merged_moments_are_those_of_the_whole(xp, rng, cut):
    x = oracle.correlated(rng, (40, 5)) + 1e6
    first, second = (bwref.moments(xp.asarray(part), group_size=3) for part in np.split(x, [cut]))
    count, mean, covariance = map(np.asarray, first.merge(second))
    assert count == 40
    assert_close(mean, x.mean(0), 1e-14)
    assert_close(covariance[0], oracle.covariance_of(x[:, :3]), 1e-8)
    assert_close(covariance[1, :2, :2], oracle.covariance_of(x[:, 3:]), 1e-8)
    with pytest.raises(ValueError, match="same features and groups"):
        first.merge(bwref.moments(xp.asarray(x)))


def test_diversity_is_equation_4(xp, rng):
    matrices = (rng.normal(size=(30, 2, 3, 3)) + 1e4).astype(np.float32)
    matrices[:, 0, 0, 1] = 0
    result = bwref.diversity(xp.asarray(matrix) for matrix in matrices)
    matrices = matrices.astype(np.float64)
    norms = np.sqrt(np.sum(matrices**2, axis=0))
    assert result.length == 30
    assert_close(result.deviation, matrices.std(axis=0), 1e-10)
    assert_close(result.normalized, (matrices / np.where(norms, norms, 1)).std(axis=0), 1e-9)


def test_diversity_streams(rng):
    tracemalloc.start()
    result = bwref.diversity(rng.normal(size=(64, 64)) for _ in range(500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.deviation.mean() == pytest.approx(1, rel=0.01)
    assert peak < 20 * 64 * 64 * 8


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ([], "at least one matrix"),
        ([np.eye(2), np.eye(3)], r"`matrix` must have shape \(2, 2\)"),
        ([np.eye(2), np.nan * np.eye(2)], "`matrix` must be finite"),
    ],
)
def test_diversity_names_bad_input(matrices, message):
    with pytest.raises(ValueError, match=message):
        bwref.diversity(matrices)
