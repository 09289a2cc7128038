"""From each norm's best result, and its sampling error, to what the user should do."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._tools.comparison.runs import BASELINE, Best, Run, Trial, by_factor

PARTS = 32
"""The validation data is cut into this many parts, to see how much a score depends on each."""


def jackknife_of_mean(scores: NDArray[Any]) -> tuple[float, ...]:
    """The mean of the examples' scores without each part of them in turn."""
    part = np.arange(len(scores)) % PARTS
    sums, counts = np.bincount(part, scores), np.bincount(part)
    return tuple(((sums.sum() - sums) / (len(scores) - counts)).tolist())


def guessed_error(score: float, examples: int, *, rises: bool) -> float:
    """The standard error of a score of which only the number of examples is known.

    A share of the examples, such as an accuracy, has the binomial error, also in percent or per
    mille. No more has a score that rises towards such a whole. Any other is taken for a mean of
    values that vary by as much as their own size, as losses do.
    """
    deviation = abs(score)
    for whole in (each for each in (1, 100, 1000) if 0 <= score <= each):
        binomial, count = math.sqrt(score * (whole - score)), score / whole * examples
        if math.isclose(count, round(count), rel_tol=1e-6):
            return binomial / math.sqrt(examples)
        deviation = min(deviation, binomial) if rises else deviation
    return deviation / math.sqrt(examples)


_STUDENT = {2: 2.92, 3: 2.13}
"""Student's t at 95%, one-sided, by the seeds on each side. With more it is about 2."""

_ONE_SEED, _LEAST = 0.03, 0.001
"""Shares of `deviation`: what is allowed for the seed if only one was run, and with any number."""

_ROUNDING = 1e-6
"""The share of a score that float32 arithmetic can change."""


class Verdict(NamedTuple):
    winner: str | None
    advice: str


def sampling_error(ours: Sequence[Trial], theirs: Sequence[Trial]) -> float:
    """The standard error that the choice of validation examples gives one norm's lead.

    It is the jackknife's, which holds for any metric: how far the lead moves when one part of the
    examples is left out for both norms. Without the parts, the two scores' own errors add up.
    """
    first, second = (
        np.mean([trial.jackknife for trial in side], axis=0) for side in (ours, theirs)
    )
    if len(leads := first - second) > 1:
        return _jackknife_error(leads)
    return math.hypot(*(max(trial.standard_error for trial in side) for side in (ours, theirs)))


def deviation(trial: Trial) -> float:
    """The standard deviation of the examples' scores. It is the yardstick that has no unit.

    For an accuracy of 0.98 it is 0.14, and for one of 98 it is 14.
    """
    error = _jackknife_error(trial.jackknife) if len(trial.jackknife) > 1 else trial.standard_error
    return error * math.sqrt(trial.examples)


def _jackknife_error(scores: Any) -> float:
    return float(np.std(scores)) * math.sqrt(len(scores) - 1)


def margin(trials: Sequence[Trial], best: Mapping[str, Best], name: str) -> float:
    """How far the examples and the seeds alone can move a norm's lead over the baseline."""
    ours, theirs = best[name], best[BASELINE]
    sides = [
        [trial for trial in trials if (trial.name, trial.factor) == (each, best[each].rate_factor)]
        for each in (name, BASELINE)
    ]
    # A side that is far off has a large deviation, which must not excuse it.
    scale = min(max(map(deviation, side)) for side in sides)
    fixed = math.hypot(2 * sampling_error(*sides), _ROUNDING * theirs.score)
    if ours.spread is None or theirs.spread is None:
        return math.hypot(fixed, _ONE_SEED * scale)
    error = math.sqrt(ours.spread**2 / ours.seeds + theirs.spread**2 / theirs.seeds)
    student = _STUDENT.get(min(ours.seeds, theirs.seeds), 2)
    return math.hypot(fixed, student * error, _LEAST * scale)


def judge(trials: Sequence[Trial], best: Mapping[str, Best], metric: str, rises: bool) -> Verdict:
    sign, theirs = 1 if rises else -1, best[BASELINE]
    others = {name: each for name, each in best.items() if name != BASELINE}
    usable = [name for name, each in others.items() if each.seeds]
    if not others:
        return Verdict(None, "No run with whitening has finished.")
    if not usable and not theirs.seeds:
        return Verdict(None, "Every rate diverged. Try lower `rate_factors`.")
    if not usable:
        advice = f"Whitening diverged at every rate, so keep batch normalization, {_at(theirs)}."
        return Verdict(BASELINE, advice)
    name = max(usable, key=lambda name: sign * best[name].score)
    ours = best[name]
    if not theirs.seeds:
        return Verdict(name, f"Use {name} {_at(ours)}: batch normalization diverged at every rate.")

    lead = sign * (ours.score - theirs.score)
    noise = margin(trials, best, name)
    facts = (
        f"{metric} is {ours.score:.4g} with {name} and {theirs.score:.4g} with "
        f"{'' if theirs.at_edge else 'tuned '}batch norm, and a step takes "
        f"{ours.seconds_per_step / theirs.seconds_per_step:.2f} times as long"
    )
    if not abs(lead) > noise:
        advice = (
            f"It is too close to call: {facts}, but chance moves the gap by {noise:.2g}. Add seeds "
            f"or validation data, or stay with batch norm {_at(theirs)}."
        )
        return Verdict(None, advice)
    # With a single rate the question is which is better at that rate, and that has an answer.
    tuning = len({trial.factor for trial in trials}) > 1
    if tuning and (behind := [n for n in ([BASELINE] if lead > 0 else usable) if best[n].at_edge]):
        losers = " and ".join(behind)
        return Verdict(None, f"There is no winner yet, since {losers} could catch up: {facts}.")
    if lead > 0:
        return Verdict(name, f"Use {name} {_at(ours)}: {facts}.")
    advice = f"Whitening does not help, so keep batch normalization, {_at(theirs)}: {facts}."
    return Verdict(BASELINE, advice)


def edges(runs: Sequence[Run], best: Mapping[str, Best], limit: int | None) -> list[str]:
    """Sentences on the norms whose best rate may lie outside the grid.

    ``limit`` is the number of rates that the grid could grow by, or None if it was interrupted.
    """
    if len({run.rate_factor for run in runs}) == 1:
        return ["Only one rate was tried, so each is at the edge of the grid, and none is tuned."]
    reason = "" if limit is None else f", after the limit of {limit} extra rates"
    return [
        f"The best rate of {name} is at the edge of the grid{reason}: add a factor "
        f"{'above' if each.rate_factor == max(by_factor(runs, name)) else 'below'} "
        f"{each.rate_factor:.3g}."
        for name, each in best.items()
        if each.at_edge
    ]


def _at(best: Best) -> str:
    times = "" if best.rate_factor == 1 else f"{best.rate_factor:.3g} times "
    return f"at {times}your learning rate ({best.learning_rate:.3g})"
