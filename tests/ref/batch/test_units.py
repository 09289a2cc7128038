"""No default output depends on a feature's unit, as long as its variance is well above ε."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bwref
from tests.support import family, oracle
from tests.support.oracle import assert_close

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@pytest.mark.parametrize("method", ["itn-cor", "zca-cor", "pca-cor"])
@given(rng=generators, features=st.integers(1, 40), group_size=st.sampled_from([2, 5, 16, 64]))
def test_outputs_and_gradients_ignore_the_units(method, rng, features, group_size):
    x, units = oracle.correlated(rng, (200, features)), 10 ** rng.uniform(-4, 4, features)
    dy, settings = rng.normal(size=x.shape), {"group_size": group_size, "epsilon": 0}
    y, pullback = bwref.whiten_vjp(x * units, method, **settings)
    assert_close(y, oracle.whiten(x, method, **settings), 1e-8)
    loss = oracle.loss_near(x, dy, method, **settings)
    oracle.assert_gradient(pullback(dy) * units, loss, x, 1e-5, directions=1)


@given(rng=generators, features=st.integers(1, 40))
def test_instance_whitening_ignores_them_by_default(rng, features):
    x, units = oracle.correlated(rng, (2, 100, features)), 10 ** rng.uniform(2, 10, features)
    y = bwref.instance_whiten((x * units).astype("float32"))
    assert_close(y, family.instance(x, epsilon=0), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pca_of_pairs_keeps_its_signs_from_batch_to_batch(rng, dtype):
    # Both axes of a 2 × 2 correlation matrix have two entries of equal magnitude.
    mixing = np.array([[1, 0.8], [0, 0.6]]) * [3, 70]
    covariances = [oracle.covariance_of(x) for x in rng.normal(size=(200, 64, 2)) @ mixing]
    signs = np.sign(bwref.whitening_matrix(np.array(covariances, dtype), "pca-cor"))
    assert (signs == [[1, 1], [1, -1]]).all()
