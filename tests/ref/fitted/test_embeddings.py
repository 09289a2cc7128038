"""A fit does not amplify what it has hardly seen, as in a language model's embeddings."""

import numpy as np
import pytest

import bwref
from tests.support import fitted_oracle as reference
from tests.support import oracle
from tests.support.oracle import assert_close
from tests.support.own_methods import registered  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def embeddings(rng):
    """With the deviations of all-MiniLM-L6-v2's typical and dead features."""
    x = oracle.with_spectrum(rng, 600, np.geomspace(0.01, 1, 48))
    x *= 0.05 / x.std(axis=0)
    x[:, 7] *= 4.5e-9 / 0.05
    return np.float32(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", [*reference.METHODS, "own-zca-cor"])
def test_a_dead_feature_is_named_and_not_amplified(embeddings, method, dtype):
    with pytest.warns(UserWarning, match="The features at 7 count as constant"):
        transform = bwref.fit_whitening(dtype(embeddings), method)
    assert transform.rank == 47
    rounded = np.float32(np.float16(embeddings))
    assert np.abs(transform.apply(rounded) - transform.apply(embeddings)).max() < 0.05


def test_a_fifth_of_the_features_may_be_dead(embeddings):
    embeddings[:, 8:17] *= 1e-7
    with pytest.warns(UserWarning, match="and 5 more count as constant"):
        assert bwref.fit_whitening(embeddings).rank == 38


def test_a_table_keeps_a_column_in_a_tiny_unit(rng, embeddings):
    unlike_units = embeddings * np.float32(10 ** rng.uniform(0, 3, 48))
    money_and_a_flag = np.column_stack(
        [1e6 * rng.normal(size=(600, 40)), rng.integers(2, size=600)]
    )
    for table in (unlike_units, embeddings[:, :20], money_and_a_flag):
        y = bwref.fit_whitening(table, "zca-cor").apply(table)
        assert_close(oracle.covariance_of(y), np.eye(table.shape[1]), 1e-4)


def test_few_samples_get_a_warning_that_names_the_cure(rng):
    x = rng.normal(size=(200, 48))
    with pytest.warns(UserWarning, match="60 samples are few for whitening 48 .*`shrinkage"):
        bwref.fit_whitening(x[:60])
    for cure in ({"shrinkage": "ledoit-wolf"}, {"n_components": 10}, {"method": "itn-cor"}):
        assert bwref.fit_whitening(x[:60], **cure).apply(x[60:]).std() < 1.2
    bwref.fit_whitening(x)


DEGENERATE = {
    "constant": lambda x: 0 * x + 3,
    "zero": lambda x: 0 * x,
    "one varies": lambda x: x * [1, 0, 0, 0],
    "duplicated": lambda x: x[:, [0, 0, 1, 1]],
    "two rows": lambda x: x[:2],
    "dependent": lambda x: np.column_stack([x[:, :3], x[:, :3].sum(axis=1)]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", DEGENERATE)
@pytest.mark.parametrize("method", [*reference.METHODS, "own-cd", "own-zca", "own-zca-cor"])
def test_a_direction_without_variance_gets_no_large_gain(rng, method, kind, dtype):
    x = dtype(DEGENERATE[kind](rng.normal(size=(50, 4))))
    smallest = x.std(axis=0).min(where=x.std(axis=0) > 0, initial=1)
    transform = bwref.fit_whitening(x, method)
    assert np.abs(transform.matrix()).max() < 10 / smallest
    if "itn" not in method and method != "bn":
        variances = np.linalg.eigvalsh(oracle.covariance_of(transform.apply(np.float64(x))))
        assert_close(variances.sum(), np.linalg.matrix_rank(x - x.mean(axis=0), 1e-4), 1e-3)
