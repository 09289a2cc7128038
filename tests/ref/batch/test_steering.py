"""``momentum="auto"``: its definition, and what it promises beside a momentum of 0.9."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bwref
from tests.support import oracle, strategies
from tests.support.oracle import DEFAULT, assert_close

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
few = settings(max_examples=8)


def states(batches, momentum="auto", method=DEFAULT, **arguments):
    estimator = bwref.RunningEstimator(
        method, momentum=momentum, **{"shrinkage": None, **arguments}
    )
    found = [estimator.init(batches[0])]
    for batch in batches:
        found.append(estimator.update(found[-1], batch))
    return found[1:]


def errors(batches, means, last=1):
    """The distances of the last moving means from ``means``: steered, and with 0.9."""
    return [
        np.linalg.norm([state.mean - means for state in states(batches, momentum)[-last:]])
        for momentum in ("auto", 0.9)
    ]


@pytest.mark.parametrize(
    ("method", "estimate"),
    [(DEFAULT, "covariance"), ("cholesky", "whitening"), ("bn", "covariance")],
)
@given(
    rng=generators,
    lengths=st.lists(st.integers(20, 90), min_size=1, max_size=10),
    features=st.integers(1, 9),
    size=st.integers(1, 5),
    speed=st.floats(0, 1),
)
def test_it_equals_the_definition(xp, method, estimate, rng, lengths, features, size, speed):
    batches, size = oracle.drifting(rng, lengths, features, speed), 1 if method == "bn" else size
    found = states(
        list(map(xp.asarray, batches)), "auto", method, group_size=size, estimate=estimate
    )
    shrinkage = oracle.default_shrinkage(method)
    expected = oracle.steered_average(batches, method, size, estimate, shrinkage=shrinkage)
    oracle.assert_state(found[-1].mean, found[-1].matrix, expected[-1], 1e-9)


@few
@given(rng=generators, speed=st.floats(0.1, 10))
def test_it_keeps_up_with_a_drift(rng, speed):
    means = speed * np.arange(40)[:, None] * rng.normal(size=16)
    ours, fixed = errors(rng.normal(size=(40, 64, 16)) + means[:, None], means[-1])
    assert ours < fixed / 4


@few
@given(rng=generators)
def test_it_keeps_up_with_variances_when_the_means_stay(rng):
    deviations = 1.03 ** np.arange(40)
    batches = rng.normal(size=(40, 256, 16)) * deviations[:, None, None]
    variances = np.diag(states(batches)[-1].matrix[0])
    assert variances.mean() == pytest.approx(deviations[-1] ** 2, rel=0.06)


@few
@given(rng=generators, offset=st.floats(-5, 5), run=st.sampled_from([None, 1, 5]))
def test_it_rests_on_noise_and_on_badly_shuffled_batches(rng, offset, run):
    swing = np.zeros(150) if run is None else (-1.0) ** (np.arange(150) // run)
    batches = offset + rng.normal(size=(150, 32, 16)) + swing[:, None, None]
    ours, fixed = errors(batches, offset, last=30)
    assert ours < 1.1 * fixed


def test_on_small_batches_it_comes_to_average_more_of_them(rng):
    ours, fixed = errors(rng.normal(size=(400, 4, 64)), 0, last=100)
    assert ours < fixed / 2


def test_it_learns_the_correlations_of_data_that_is_standardized_already(rng):
    batches = (rng.normal(size=(100, 32, 16)) + rng.normal(size=(100, 32, 1))) / 2**0.5
    correlations = states(batches, shrinkage=0)[-1].matrix[0][np.triu_indices(16, 1)]
    assert correlations.mean() == pytest.approx(0.5, rel=0.1)


@few
@given(rng=generators, distance=st.floats(10, 1e6))
def test_one_odd_batch_gets_little_weight_however_far_out(rng, distance):
    batches = rng.normal(size=(40, 32, 16))
    batches[-1] += distance
    assert np.abs(states(batches)[-1].mean).max() < 0.3 * distance


def test_a_batch_of_one_row_hardly_counts_and_does_not_blind_it(rng):
    batches = oracle.drifting(rng, [64] * 20 + [1] + [64] * 5, 16)
    *_, before, after = (found := states(batches, epsilon=1e-8))[:21]
    assert_close(after.matrix, before.matrix, 1 / 60)
    assert_close(found[-1].mean, batches[-1].mean(0), 1e-9)


@few
@given(rng=generators)
def test_no_weight_depends_on_the_units(rng):
    batches, units = (
        np.stack(oracle.drifting(rng, [32] * 260, 6, 0.03)),
        10 ** rng.uniform(-2, 2, 6),
    )
    plain, scaled = (states(each, epsilon=0)[-1] for each in (batches, batches * units))
    assert_close(scaled.mean / units, plain.mean, 1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", [np.nan, np.inf, 1e30, None])
def test_an_unusable_batch_changes_nothing(rng, fault):
    batches = [each.astype("float32") for each in oracle.drifting(rng, [30] * 4, 6)]
    bad = batches[0][:0] if fault is None else batches[0] * np.float32([fault, 1, 1, 1, 1, 1])
    np.testing.assert_equal(states([*batches[:2], bad, *batches[2:]])[-1], states(batches)[-1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    batches=st.lists(
        strategies.degenerate_batches(st.integers(1, 40), st.just(7)), min_size=2, max_size=5
    ),
    epsilon=st.sampled_from([0, 1e-3]),
)
def test_degenerate_batches_leave_an_average_of_them(batches, epsilon):
    state = states(batches, group_size=4, epsilon=epsilon)[-1]
    assert all(np.isfinite(part).all() for part in state)
    largest = np.max([np.abs(batch.mean(0, dtype=float)) for batch in batches], axis=0)
    assert (np.abs(state.mean) <= 1.001 * largest + 1e-6 * np.abs(np.vstack(batches)).max(0)).all()


def test_a_state_without_steering_is_refused(rng):
    x, estimator = rng.normal(size=(20, 3)), bwref.RunningEstimator("zca", momentum="auto")
    with pytest.raises(ValueError, match="`momentum='auto'` needs steering"):
        estimator.update(bwref.RunningEstimator("zca").init(x), x)


@pytest.mark.parametrize("method", ["zca", "cholesky"])
def test_full_whitening_never_goes_by_one_small_batch(rng, method):
    """16 samples span 15 of 32 directions, and the others would be amplified by 1 / √ε."""
    batches = [rng.normal(size=(16, 32)) + 0.5 * step for step in range(60)]
    estimator = bwref.RunningEstimator(method, momentum="auto")
    y = estimator.whiten(states(batches, method=method)[-1], rng.normal(size=(4000, 32)))
    assert 0.9 < y.var(axis=0).mean() < 1.3
