"""`center=False`: whitening the second moment about zero."""

import pickle

import dask.array
import numpy as np
import pytest
from sklearn.base import clone

import bwref
from bwref.sklearn import Whitener
from tests.support import fitted_oracle as reference
from tests.support.fitted_oracle import METHODS, skewed
from tests.support.oracle import assert_close

SETTINGS = [{}, {"epsilon": 0.1, "ddof": 1, "shrinkage": 0.2}, {"shrinkage": "ledoit-wolf"}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_equals_the_definition_whole_and_in_chunks(rng, method, settings):
    x = skewed(rng, 40, 5)
    expected = x @ reference.uncentred_matrix(x, method, **settings).T
    for data in (x, np.split(x, [1, 3, 20])):
        transform = bwref.fit_whitening(data, method, center=False, **settings)
        assert_close(transform.apply(x), expected, 1e-9)
        assert_close(transform.invert(expected), x, 1e-9)
        assert not transform.mean.any()


@pytest.mark.parametrize("settings", SETTINGS[1:], ids=str)
@pytest.mark.parametrize("method", ["zca", "zca-cor", "cholesky"])
def test_fewer_samples_than_features(rng, method, settings):
    x = skewed(rng, 5, 12)
    transform = bwref.fit_whitening(x, method, center=False, **settings)
    assert_close(transform.matrix(), reference.uncentred_matrix(x, method, **settings), 1e-9)


def test_every_source(rng):
    x = skewed(rng, 40, 5)
    whitener = clone(Whitener(center=False)).partial_fit(x[:7])
    whitener = pickle.loads(pickle.dumps(whitener)).partial_fit(x[7:])
    others = (bwref.moments(x), dask.array.from_array(x, chunks=(15, 5)))
    for transform in (whitener.transform_, *(bwref.fit_whitening(d, center=False) for d in others)):
        assert_close(transform.apply(x), x @ reference.uncentred_matrix(x, "zca").T, 1e-9)


@pytest.mark.parametrize("features", [6, 300])
def test_a_large_mean_hides_no_direction_of_float32_data(rng, features):
    x = np.float32(rng.normal(size=(1000, features)) + 1e3)
    y = bwref.fit_whitening(x, center=False).apply(np.float64(x))
    assert_close(y.T @ y / 1000, np.eye(features), 1e-4)


@pytest.mark.parametrize("method", ["zca", "pca-cor", "cholesky"])
def test_a_constant_counts_and_zeros_or_dependent_features_do_not(rng, method):
    a, b = np.float32(rng.normal(size=(2, 200)) + 50)
    x = np.stack([a, b, a + b, 0 * a, 0 * a + 3], axis=1)
    transform = bwref.fit_whitening(x, method, center=False)
    y = transform.apply(x)
    assert transform.rank == 3
    assert_close(np.linalg.eigvalsh(y.T @ y / 200), [0, 0, 1, 1, 1], 1e-4)


def test_one_sample_is_enough():
    assert_close(bwref.fit_whitening([[3, 4]], center=False).apply([3, 4]), [0.6, 0.8], 1e-12)


def test_refusals():
    with pytest.raises(ValueError, match="`center` must be True or False"):
        bwref.fit_whitening(np.eye(3), center="no")
    with pytest.raises(ValueError, match="overflow"):
        bwref.fit_whitening(np.full((4, 2), 1e200), center=False)
