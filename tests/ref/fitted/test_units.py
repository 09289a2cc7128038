"""Fitted transforms are right whatever the units of the features."""

import pickle

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pytest

import bwref
from bwref.sklearn import Whitener
from tests.support import fitted_oracle as reference
from tests.support import oracle
from tests.support.fitted_oracle import EXACT, units
from tests.support.oracle import assert_close, covariance_of

FORMS = {"float64": (np.float64, 1e-7), "float32": (np.float32, 1e-5), "jax": (jnp.asarray, 2e-5)}


def assert_round_trip(transform, x, tolerance):
    """Each feature comes back to within a share of its own size."""
    size = np.abs(x).max(0)
    assert_close(transform.invert(transform.apply(x)) / size, x / size, tolerance)


def assert_white(y, rank, tolerance):
    values = np.linalg.eigvalsh(covariance_of(y))[::-1]
    assert_close(values, np.arange(len(values)) < rank, tolerance)


@pytest.mark.parametrize("method", ["zca", "pca"])
def test_a_time_an_age_a_flag_and_a_fraction(rng, method):
    x = rng.uniform([1.4e9, 18, 0, 0], [1.7e9, 90, 2, 1], (1000, 4))
    x[:, :3] //= 1
    whitener = Whitener(method).fit(x)
    assert whitener.rank_ == 4
    assert_close(covariance_of(whitener.transform(x)), np.eye(4), 1e-12)
    assert_round_trip(whitener.transform_, x, 1e-12)


@pytest.mark.parametrize("features", [5, 30])
@pytest.mark.parametrize("form", FORMS)
def test_zca_and_pca_stay_themselves(rng, form, features):
    convert, tolerance = FORMS[form]
    for _ in range(5):
        x = convert(oracle.correlated(rng, (200, features)) * units(rng, features))
        deviations, axes = reference.principal(x)
        scores = (np.float64(x) - np.float64(x).mean(0)) @ axes / deviations
        zca, pca = (bwref.fit_whitening(x, method) for method in ("zca", "pca"))
        assert_close(zca.apply(x), scores @ axes.T, tolerance)
        signs = np.sign(axes[np.abs(axes).argmax(0), range(features)])
        assert_close(pca.apply(x), scores * signs, 10 * tolerance)  # Near ties turn the axes.
        for transform in (zca, pca):
            assert transform.rank == features
            np.testing.assert_allclose(transform.variances, deviations**2, tolerance)
            assert_round_trip(transform, x, tolerance)


@pytest.mark.parametrize(
    ("rows", "features", "rank"), [(200, 8, 8), (200, 12, 7), (9, 30, 8), (20, 30, 6)]
)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", EXACT)
def test_rescaling_changes_neither_rank_nor_whiteness(rng, method, form, rows, features, rank):
    convert, tolerance = FORMS[form]
    for _ in range(4):
        # Features that repeat others in another unit differ from them by their rounding.
        sources = rng.permutation(features) % (rank if rank < rows - 1 else features)
        x = convert(oracle.correlated(rng, (rows, features))[:, sources] * units(rng, features))
        transform = pickle.loads(pickle.dumps(bwref.fit_whitening(x, method)))
        assert transform.rank == rank
        assert_white(transform.apply(x), rank, 20 * tolerance)
        assert_round_trip(transform, x, 20 * tolerance)


@pytest.mark.parametrize("method", ["bn", "cholesky", "zca-cor", "pca-cor", "itn-cor"])
def test_methods_that_ignore_units(rng, method):
    x = oracle.correlated(rng, (100, 6))
    rescaled = x * units(rng, 6)
    y = bwref.fit_whitening(rescaled, method).apply(rescaled)
    assert_close(y, reference.whiten(x, x, method), 1e-10)


@pytest.mark.parametrize("source", ["chunks", "moments", "dask", "many features"])
def test_every_way_to_fit(rng, source):
    features = 260 if source == "many features" else 6  # Those are multiplied in float32.
    x = np.float32(oracle.correlated(rng, (600, features)) * units(rng, features))
    data = {
        "chunks": np.split(x, [1, 3, 300]),
        "moments": bwref.moments(x[:70]).merge(bwref.moments(x[70:])),
        "dask": da.from_array(x, chunks=(250, 4)),
    }.get(source, x)
    expected = (x - np.float64(x).mean(0)) @ reference.power(x, -0.5)
    assert_close(bwref.fit_whitening(data).apply(x), expected, 2e-5)


@pytest.mark.parametrize(
    "settings", [{"epsilon": 0.1}, {"shrinkage": 1e-16}, {"n_components": 5}, {"n_components": 2}]
)
@pytest.mark.parametrize("rows", [7, 100])
def test_a_ridge_and_truncation_act_on_the_true_components(rng, rows, settings):
    x, new = oracle.correlated(rng, (2, rows, 8)) * [1, 1e8, 3, 0.3, 1, 1e4, 2, 1]
    deviations, axes = reference.principal(np.tile(x, (2, 1)))  # Jacobi's method needs the rows.
    ridge = settings.get("epsilon", 0) + settings.get("shrinkage", 0) * x.var(0).mean()
    count = settings.get("n_components", 8)
    scores = (new - x.mean(0)) @ axes[:, :count] / np.sqrt(deviations[:count] ** 2 + ridge)
    transform = bwref.fit_whitening(x, **settings)
    assert transform.rank == count
    assert_close(transform.apply(new), scores @ axes[:, :count].T, 1e-6)


@pytest.mark.parametrize("method", ["cholesky", "bn"])
def test_other_methods_truncate_without_losing_small_features(rng, method):
    x = oracle.correlated(rng, (100, 4)) * [1e8, 1, 2, 1e-3]
    y = bwref.fit_whitening(x, method, n_components=3).apply(x)
    assert_close(y[:, :3], reference.whiten(x[:, :3], x[:, :3], method), 1e-5)


# A ridge keeps the direction that is only rounding, at a gain that float32 can just bear.
@pytest.mark.parametrize(("epsilon", "tolerance"), [(0, 1e-5), (1e-5, 1e-2)])
def test_the_rounding_of_large_features_stays_out_of_small_ones(rng, epsilon, tolerance):
    start, length = 1e8 * rng.normal(size=(2, 500))
    x = np.float32(np.column_stack([start, length, start + length, rng.normal(size=(500, 2))]))
    transform = bwref.fit_whitening(x, epsilon=epsilon)
    assert transform.rank == (5 if epsilon else 4)
    assert_white(transform.apply(x), 4, tolerance)
    assert_round_trip(transform, x, tolerance)


@pytest.mark.parametrize("rows", [4, 100])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", ["zca", "zca-cor", "itn-cor"])
def test_a_constant_and_mere_rounding_come_out_as_zero(rng, method, dtype, rows):
    x = dtype(rng.normal(size=(rows, 5)) * [1, 1e-4, 1e4, 0, 0] + [0, 0, 0, 0.1, 1e9])
    x[::2, 4] = np.nextafter(x[0, 4], dtype(2e9))
    if dtype is np.float64:
        x[:, 3] = (5 * x[:, 0] + 0.1) - 5 * x[:, 0]
    transform = bwref.fit_whitening(x, method)
    assert transform.rank == 3
    assert np.abs(transform.apply(x)[:, 3:]).max() < 1e-12


def test_a_residue_around_zero_is_dropped_but_not_a_flag_beside_nanoseconds(rng):
    shares = rng.dirichlet(np.ones(5), 200)
    nanoseconds, flag = rng.uniform(1.4e18, 1.7e18, 200), rng.integers(2, size=200)
    x = np.column_stack([nanoseconds, flag, shares[:, :3], shares.sum(1) - 1])
    assert x[:, -1].any()
    y = bwref.fit_whitening(x).apply(x)
    assert_close(covariance_of(y), np.diag([1, 1, 1, 1, 1, 0]), 1e-10)


def test_a_small_feature_whose_squares_underflow_float32(rng):
    x = np.float32(rng.normal(size=(600, 260)) * np.geomspace(3e-22, 1e-12, 260))
    assert_close(covariance_of(bwref.fit_whitening(x).apply(x)), np.eye(260), 1e-4)
