"""`compare` with functions that build modules, and with the running statistics as they are."""

import numpy as np
import pytest
from torch import nn

from bwref.torch import BatchWhitening, PatchWhitening
from tests.ref.torch.surgery.networks import global_random_state
from tests.ref.torch.surgery.test_compare import X, compare, descent, network


def with_patches():
    patches = PatchWhitening(1, (1, 2), shrinkage=1e-7).adapt(X.reshape(-1, 1, 1, 2))
    return nn.Sequential(nn.Unflatten(1, (1, 1, 2)), patches, nn.Flatten(), network()[-1])


def without_a_norm():
    return network()[1:]


def test_a_stem_of_patch_whitening_is_compared_with_batch_norm():
    result = compare(network, candidates={"stem": with_patches, "none": without_a_norm})
    for run, curvature in zip(result.runs, (0.1, 1, 0.1), strict=True):
        assert run.scores == pytest.approx(descent(0.3, curvature), rel=1e-3)
    assert result.advice.endswith("with_patches()")


def test_each_seed_has_initial_weights_of_its_own_for_all_norms_and_rates():
    def build():
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))

    candidates, before = {"same": build, "converted": {"method": "bn"}}, global_random_state()
    settings = {"rate_factors": [1e-5, 2e-5], "max_extra_rates": 0, "seeds": 3}
    result = compare(build, candidates=candidates, **settings)
    scores = np.array([[x.scores[0] for x in result.runs if x.seed == seed] for seed in range(3)])
    # PyTorch's own norm keeps the unbiased variance, which is larger by one part in 255.
    np.testing.assert_allclose(scores, scores[:, :1].repeat(6, axis=1), rtol=1 / 255)
    assert np.diff(np.sort(scores[:, 0])).min() > 0.05
    np.testing.assert_equal(global_random_state(), before)


ESTIMATES = {
    name: {"method": "zca", "estimate": name, "momentum": 0.5}
    for name in ("covariance", "whitening")
}


def test_without_recalibrating_the_running_statistics_are_scored():
    result = compare(candidates=ESTIMATES, rate_factors=[10], recalibrate=False)
    # One step at this rate fits y. Along it the variance is 0.1, and the averages start at 1.
    old = 0.5 ** np.arange(1, 4)
    gains = {
        "covariance": (old + (1 - old) * 0.1) ** -0.5,
        "whitening": old + (1 - old) * 0.1**-0.5,
    }
    for name, gain in gains.items():
        assert result.best[name].scores == pytest.approx((1 - gain * 0.1**0.5) ** 2, rel=1e-3)


def by_estimate(estimate, *after):
    return lambda: nn.Sequential(BatchWhitening(2, estimate=estimate), *after, nn.Linear(2, 1))


@pytest.mark.parametrize("candidates", [ESTIMATES, {name: by_estimate(name) for name in ESTIMATES}])
def test_candidates_that_recalibrating_would_make_identical_are_refused(candidates):
    with pytest.raises(ValueError, match=r"very same scores\. Pass `recalibrate=False`"):
        compare(candidates=candidates)


def test_candidates_that_also_differ_otherwise_are_not_refused():
    candidates = {"plain": by_estimate("covariance"), "bent": by_estimate("whitening", nn.ReLU())}
    best = compare(candidates=candidates, rate_factors=[1]).best
    assert best["plain"].score != best["bent"].score


def test_a_function_must_return_a_module():
    with pytest.raises(TypeError, match="'mine' must return a Module"):
        compare(candidates={"mine": lambda: None})
    with pytest.raises(ValueError, match="must call its module once"):
        compare(candidates={"mine": lambda: nn.LazyLinear(1)})
