"""Shrinkage, against its definition and on generated batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bwref
from tests.support import hard_inputs, oracle, strategies
from tests.support.oracle import ALL_METHODS, DEFAULT, assert_close

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
shrinkages = st.just("auto") | st.floats(0.05, 1)


@pytest.mark.parametrize("method", [each for each in ALL_METHODS if "pca" not in each])
@given(
    rng=generators,
    shape=st.tuples(st.integers(3, 40), st.integers(1, 12)),
    group_size=st.none() | st.integers(1, 7),
    shrinkage=shrinkages,
)
def test_values_and_gradients(xp, method, rng, shape, group_size, shrinkage):
    x, dy = oracle.correlated(rng, shape), rng.normal(size=shape)
    settings = {"group_size": group_size, "shrinkage": shrinkage}
    y, pullback = bwref.whiten_vjp(xp.asarray(x), method, **settings)
    assert_close(y, oracle.whiten(x, method, **settings), 1e-8)
    loss = oracle.loss_near(x, dy, method, **settings)
    oracle.assert_gradient(pullback(xp.asarray(dy)), loss, x, 1e-5, directions=1)


@pytest.mark.parametrize(("samples", "kept"), [(4, 1 / 5), (8, 1 / 2), (24, 3 / 4)])
def test_what_auto_keeps_of_a_correlation_of_one(samples, kept):
    x = np.tile([[1.0, 3.0], [-1.0, -3.0]], (samples // 2, 1))
    estimator = bwref.RunningEstimator("zca", momentum=0, epsilon=0, shrinkage="auto")
    state = estimator.update(estimator.init(x), x)
    assert_close(state.matrix[0], [[1, 3 * kept], [3 * kept, 9]], 1e-12)


@given(rng=generators)
def test_all_of_it_is_batch_norm(rng):
    x = oracle.correlated(rng, (5, 9))
    assert_close(
        bwref.whiten(x, "zca", shrinkage=1), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3), 1e-9
    )


@given(rng=generators, shrinkage=shrinkages)
def test_the_default_method_still_ignores_the_units(rng, shrinkage):
    x, settings = oracle.correlated(rng, (12, 9)), {"epsilon": 0, "shrinkage": shrinkage}
    in_other_units = bwref.whiten(x * 10 ** rng.uniform(-6, 6, 9), DEFAULT, **settings)
    assert_close(in_other_units, bwref.whiten(x, DEFAULT, **settings), 1e-9)


@pytest.mark.filterwarnings("error:A batch of")
@given(x=strategies.degenerate_batches(st.integers(1, 300), st.integers(1, 70)))
def test_a_degenerate_batch_stays_finite_and_needs_no_warning(x):
    y, pullback = bwref.whiten_vjp(x, DEFAULT, shrinkage="auto")
    assert np.isfinite(pullback(np.float32(hard_inputs.randn(*x.shape)))).all()
    assert hard_inputs.total_variance(y) <= 1.01 * x.shape[1]


@pytest.mark.parametrize("method", ALL_METHODS)
def test_none_is_auto_for_the_default_method_alone(rng, method):
    x, meant = oracle.correlated(rng, (20, 4)), "auto" if method == "itn-cor" else 0
    assert_close(
        bwref.whiten(x, method, shrinkage=None), oracle.whiten(x, method, shrinkage=meant), 1e-8
    )


def test_with_few_samples_the_noise_is_batch_norms(rng):
    data, settings = rng.normal(size=(2000, 64)), {"batch_size": 32, "num_batches": 40, "rng": 0}

    def relative(method, **others):
        details = bwref.snd_details(data, method, **settings, **others)
        return details.snd / details.scale

    assert relative(DEFAULT, shrinkage="auto") < 1.1 * relative("bn") < relative(DEFAULT)
    with pytest.raises(ValueError, match="`shrinkage` must be 0 when `method` is a function"):
        bwref.snd(data, np.tanh, shrinkage=0.5, **settings)


@pytest.mark.parametrize("value", [-0.1, 1.1, np.nan, "oas", True, [0.1]])
def test_another_value_is_refused(value):
    with pytest.raises(
        ValueError, match="`shrinkage` must be a number from 0 to 1, 'auto' or None"
    ):
        bwref.whiten(np.eye(3), "zca", shrinkage=value)
