"""The grid of rates and the choice of a winner, from runs whose scores are given."""

import math
import subprocess
import sys

import numpy as np
import pytest

from bwref._tools import comparison
from bwref._tools.comparison import grid
from bwref._tools.comparison.result import conclude
from bwref._tools.comparison.runs import Epoch, Run, Trial, best_of_each


def runs(name, factor, *curves):
    return [
        Run(
            name, factor, factor / 10, seed, math.isnan(curve[-1]), curve, (5, 10), (1.0, 2.0), None
        )
        for seed, curve in enumerate(curves)
    ]


def test_a_rate_counts_by_its_mean_and_not_at_all_if_a_seed_diverges():
    found = [
        *runs("bn", 1, (0.8, 0.7), (0.8, 0.7)),
        *runs("bn", 3, (0.1, 0.9), (0.1, 0.4)),
        *runs("itn", 1, (0.7, 0.8), (0.8, 0.9)),
        *runs("itn", 3, (0.9, 0.99), (0.9, math.nan)),
    ]
    best, target = best_of_each(found, 1)
    assert (best["bn"].rate_factor, best["itn"].rate_factor) == (1, 1)
    assert target == 0.8  # batch norm's best epoch, which is not its last
    assert (best["itn"].score, best["itn"].spread) == pytest.approx((0.85, 0.1 / 2**0.5))
    assert (best["itn"].steps_to_target, best["itn"].seconds_to_target) == (10, 2)
    assert best_of_each(found, -1)[0]["bn"].rate_factor == 3


CALLS = {"itn": "convert(model, method='itn')"}


def result_of(trials, planned=0, limit=0):
    settings = {"model": "m", "metric": "accuracy", "rises": True, "notes": []}
    settings["rates"] = {trial.name: 1 for trial in trials}
    return conclude(trials, planned, max_extra_rates=limit, calls=CALLS, **settings)


@pytest.mark.parametrize(
    ("theirs", "ours", "sampling_error", "winner"),
    [
        ([0.80], [0.82], 0.004, "itn"),
        ([0.80], [0.82], 0.012, None),
        ([0.82], [0.80], 0.004, "bn"),
        ([0.80], [0.805], 0, None),
        ([0.98], [0.985], 0, "itn"),
        ([0.78, 0.80, 0.82], [0.79, 0.81, 0.83], 0.004, None),
        ([0.799, 0.8, 0.801], [0.809, 0.81, 0.811], 0.004, "itn"),
        ([0.8, 0.8], [0.801, 0.801], 0.004, None),
        ([0.8, 0.8], [0.800001, 0.800001], 0, None),
        ([math.nan], [0.1], 0.1, "itn"),
        ([0.1], [math.nan], 0.1, "bn"),
        ([math.nan], [math.nan], 0.1, None),
    ],
)
@pytest.mark.parametrize("unit", [1, 100, 0.007])
def test_a_lead_must_exceed_chance_in_any_unit(theirs, ours, sampling_error, winner, unit):
    # Both norms score 0.1 more on one half of the examples, which says nothing of their gap.
    both = (("bn", theirs, 0.1), ("itn", ours, 0.1 + sampling_error))
    trials = [
        Trial(
            name,
            1,
            seed,
            [Epoch(1, 1, unit * score, 0, 0)],
            jackknife=(unit * (score - shift), unit * (score + shift)),
            examples=score * (1 - score) / shift**2,  # for an accuracy with this standard error
        )
        for name, scores, shift in both
        for seed, score in enumerate(scores)
    ]
    assert result_of(trials).winner == winner


def searched(peaks, factors=(1 / 3, 1, 3), limit=4, stable=math.inf):
    """Each norm's score is a hill over the rate, with this (factor, height) at its top."""

    def train(trial, report):
        factor, height = peaks[trial.name]
        score = height - 0.01 * abs(math.log(trial.factor / factor))
        report(Epoch(1, 1, score if trial.factor < stable else math.nan, 0, 0))
        trial.jackknife = (score, score)

    settings = {"seeds": 2, "metric": "accuracy", "rises": True, "verbose": False}
    trials, planned = grid.search(train, list(peaks), factors, max_extra_rates=limit, **settings)
    return result_of(trials, planned, limit)


def powers_of_three(result, name):
    factors = [run.rate_factor for run in result.runs if (run.name, run.seed) == (name, 1)]
    return sorted(np.round(np.log(factors) / np.log(3)))


def test_each_grid_grows_until_its_best_is_inside():
    # On the first grid, itn leads.
    result = searched({"bn": (27, 0.8), "itn": (1, 0.79), "zca": (1 / 3, 0.5)})
    assert powers_of_three(result, "bn") == [-1, 0, 1, 2, 3, 4]
    assert powers_of_three(result, "itn") == [-1, 0, 1]
    assert powers_of_three(result, "zca") == [-2, -1, 0, 1]
    assert (result.winner, result.best["bn"].rate_factor, result.interrupted) == ("bn", 27, False)
    assert "tuned batch norm" in result.advice
    assert "edge" not in result.advice


@pytest.mark.parametrize(("height", "winner"), [(0.5, "bn"), (0.9, None)])
def test_at_the_limit_a_norm_can_win_but_not_lose(height, winner):
    result = searched({"bn": (1e6, 0.8), "itn": (1, height)}, limit=2)
    assert (powers_of_three(result, "bn"), result.winner) == ([-1, 0, 1, 2, 3], winner)
    assert "tuned" not in result.advice
    assert result.advice.endswith(
        "The best rate of bn is at the edge of the grid, after the limit of 2 extra rates: "
        "add a factor above 27."
    )


def test_a_grid_on_which_all_diverges_grows_downward():
    result = searched({"bn": (1 / 27, 0.8), "itn": (1 / 27, 0.9)}, stable=0.1)
    assert (powers_of_three(result, "bn"), result.winner) == ([-4, -3, -2, -1, 0, 1], "itn")


def test_a_single_rate_stays_single():
    result = searched({"bn": (9, 0.8), "itn": (9, 0.9)}, factors=[1])
    assert (len(result.runs), result.winner) == (4, "itn")
    assert "none is tuned" in result.advice


def test_the_tools_import_no_framework_and_no_matplotlib():
    heavy = {"keras", "torch", "jax", "tensorflow", "matplotlib"}
    program = f"import sys, bwref.internal; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        ({}, "convert(model)"),
        (
            {"layers": ["a", "b"], "group_size": None},
            "convert(model, layers=['a', 'b'], group_size=None)",
        ),
        ({"data": [1.0, 2.0], "layers": callable}, "convert(model, data=data, layers=layers)"),
    ],
)
def test_a_candidate_is_shown_as_the_call_that_builds_it(arguments, call):
    candidates = comparison.checked_candidates({"mine": arguments}, "layers", type)
    assert candidates.calls("bwkeras", {}) == {"mine": f"bwkeras.{call}"}
