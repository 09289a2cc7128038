"""What each method promises, on generated batches."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import bwref
from bwref.internal import METHODS as TABLE
from tests.support import oracle
from tests.support.oracle import ALL_METHODS as METHODS
from tests.support.oracle import ESTIMATES, EXACT_METHODS, assert_close, covariance_of

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
group_sizes = st.none() | st.integers(1, 12)


@st.composite
def batches(draw, max_features=10):
    features = draw(st.integers(1, max_features))
    rows = draw(st.integers(3 * features + 5, 3 * features + 60))
    return oracle.correlated(draw(generators), (rows, features))


def whiten(xp, x, method, **settings):
    return np.asarray(bwref.whiten(xp.asarray(x), method, **settings))


def matrix(xp, covariance, method, **settings):
    return np.asarray(bwref.whitening_matrix(xp.asarray(covariance), method, **settings))


def test_every_method_is_under_test():
    assert set(TABLE) == set(METHODS)


@pytest.mark.parametrize("method", METHODS)
@given(x=batches(40), group_size=st.none() | st.integers(1, 45), iterations=st.integers(1, 6))
def test_equals_the_definition(xp, method, x, group_size, iterations):
    settings = {"group_size": group_size, "iterations": iterations}
    assert_close(whiten(xp, x, method, **settings), oracle.whiten(x, method, **settings), 1e-8)


@pytest.mark.parametrize("method", EXACT_METHODS)
@given(x=batches())
def test_output_covariance_is_the_identity(xp, method, x):
    y = whiten(xp, x, method, epsilon=0)
    assert_close(y.T @ y / len(y), np.eye(x.shape[1]), 1e-9)


@given(x=batches())
def test_zca_is_symmetric(xp, x):
    g = matrix(xp, covariance_of(x), "zca")
    assert_close(g, g.T, 1e-12)


@given(x=batches(), rng=generators)
def test_zca_is_rotation_equivariant(xp, x, rng):
    rotation, _ = np.linalg.qr(rng.normal(size=(x.shape[1],) * 2))
    assert_close(whiten(xp, x @ rotation, "zca"), whiten(xp, x, "zca") @ rotation, 1e-9)


@given(x=batches())
def test_zca_is_the_closest_whitening(xp, x):
    # Every whitening is a rotation of any other, so Procrustes finds the closest of all.
    other = oracle.whiten(x, "cholesky", epsilon=0)
    rotation, _ = scipy.linalg.orthogonal_procrustes(other, x - x.mean(0))
    assert_close(whiten(xp, x, "zca", epsilon=0), other @ rotation, 1e-9)


@given(x=batches())
def test_cholesky_is_lower_triangular(xp, x):
    g = matrix(xp, covariance_of(x), "cholesky")
    assert not np.triu(g, 1).any()
    assert (np.diag(g) > 0).all()


@given(x=batches())
def test_itn_tends_to_zca(xp, x):
    target = oracle.whiten(x, "zca")
    errors = [np.linalg.norm(whiten(xp, x, "itn", iterations=t) - target) for t in (1, 3, 6, 25)]
    assert (np.diff(errors) < 1e-10).all()
    assert errors[-1] < 1e-9


@pytest.mark.parametrize("method", METHODS)
@given(x=batches(), size=st.integers(1, 6))
def test_groups_equal_separate_calls(xp, method, x, size):
    parts = [whiten(xp, x[:, i : i + size], method) for i in range(0, x.shape[1], size)]
    assert_close(whiten(xp, x, method, group_size=size), np.hstack(parts), 1e-10)


@pytest.mark.parametrize("method", METHODS)
@given(x=batches(), group_size=group_sizes, rng=generators)
def test_shift_invariance(xp, method, x, group_size, rng):
    shifted = x + 1e3 * rng.normal(size=x.shape[1])
    expected = whiten(xp, x, method, group_size=group_size)
    assert_close(whiten(xp, shifted, method, group_size=group_size), expected, 1e-9)


@pytest.mark.parametrize("method", METHODS)
@given(x=batches(), group_size=group_sizes, iterations=st.integers(1, 6), rng=generators)
def test_pullback_equals_finite_differences(xp, method, x, group_size, iterations, rng):
    settings = {"group_size": group_size, "iterations": iterations}
    dy = rng.normal(size=x.shape) + 1
    _, pullback = bwref.whiten_vjp(xp.asarray(x), method, **settings)
    loss = oracle.loss_near(x, dy, method, **settings)
    oracle.assert_gradient(pullback(xp.asarray(dy)), loss, x, 1e-6)


@pytest.mark.parametrize("method", METHODS)
@given(x=batches(), group_size=group_sizes, shrinkage=st.sampled_from([0, "auto"]), rng=generators)
def test_pullback_equals_the_reference(xp, method, x, group_size, shrinkage, rng):
    settings, dy = {"group_size": group_size, "shrinkage": shrinkage}, rng.normal(size=x.shape)
    _, pullback = bwref.whiten_vjp(xp.asarray(x), method, **settings)
    expected = bwref.reference.BatchWhitening(method, **settings).backward(x.T, dy.T).T
    assert_close(pullback(xp.asarray(dy)), expected, 1e-7)


@pytest.mark.parametrize("estimate", ESTIMATES)
@pytest.mark.parametrize("method", METHODS)
@given(x=batches(), group_size=group_sizes)
def test_training_equals_inference_at_momentum_zero(xp, method, estimate, x, group_size):
    estimator = bwref.RunningEstimator(method, estimate=estimate, momentum=0, group_size=group_size)
    batch = xp.asarray(x)
    state = estimator.update(estimator.init(batch), batch)
    assert_close(
        estimator.whiten(state, batch), whiten(xp, x, method, group_size=group_size), 1e-12
    )


@pytest.mark.parametrize("method", METHODS)
@given(
    others=st.lists(st.integers(3, 7), min_size=1, max_size=3),
    features=st.integers(1, 40),
    position=st.integers(0, 3),
    group_size=st.sampled_from([2, 5, 16]),
    rng=generators,
)
def test_any_rank_and_axis(xp, method, others, features, position, group_size, rng):
    shape, axis = [others[0] + 20, *others[1:]], min(position, len(others))
    shape.insert(axis, features)
    x, dy = oracle.correlated(rng, shape, axis), rng.normal(size=shape)
    settings = {"axis": axis, "group_size": group_size}
    y, pullback = bwref.whiten_vjp(xp.asarray(x), method, **settings)
    assert_close(y, oracle.whiten(x, method, **settings), 1e-8)
    loss = oracle.loss_near(x, dy, method, **settings)
    oracle.assert_gradient(pullback(xp.asarray(dy)), loss, x, 1e-5, directions=1)


@pytest.mark.parametrize(("size", "variance"), [(16, 0.97), (64, 0.59), (512, 0.11)])
def test_itn_whitens_as_partly_as_documented(size, variance):
    assert bwref.whitening_matrix(np.eye(size), "itn")[0, 0] ** 2 == pytest.approx(
        variance, abs=5e-3
    )
