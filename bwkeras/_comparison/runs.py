"""What each run found, and each norm's best rate."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BASELINE = "bn"


@dataclass(frozen=True)
class Run:
    """One norm at one rate and seed. `Comparison` defines each field."""

    name: str
    rate_factor: float
    learning_rate: float
    seed: int
    diverged: bool
    scores: tuple[float, ...]
    steps: tuple[int, ...]
    seconds: tuple[float, ...]
    test_score: float | None


@dataclass(frozen=True)
class Best:
    """One norm at its best rate, over the seeds. `Comparison` defines each field."""

    rate_factor: float = math.nan
    learning_rate: float = math.nan
    score: float = math.nan
    spread: float | None = None
    seeds: int = 0
    scores: tuple[float, ...] = ()
    test_score: float | None = None
    seconds_per_step: float = math.nan
    steps_to_target: int | None = None
    seconds_to_target: float | None = None
    at_edge: bool = False


def by_factor(runs: Sequence[Run], name: str) -> dict[float, list[Run]]:
    own = [run for run in runs if run.name == name]
    factors = sorted({run.rate_factor for run in own})
    return {factor: [run for run in own if run.rate_factor == factor] for factor in factors}


def final_score(runs: Sequence[Run]) -> float:
    """The mean over the seeds, or NaN if any diverged: such a rate cannot be recommended."""
    if any(run.diverged for run in runs):
        return math.nan
    return statistics.fmean(run.scores[-1] for run in runs)


def best_of_each(runs: Sequence[Run], sign: int) -> tuple[dict[str, Best], float]:
    """Each norm's `Best`, and the target: the best epoch of the baseline at its best rate."""
    names = list(dict.fromkeys(run.name for run in runs))
    chosen = {name: _at_best_rate(by_factor(runs, name), sign) for name in names}
    baseline = chosen.get(BASELINE)
    target = sign * max(sign * score for score in _curve(baseline)) if baseline else math.nan
    best = {name: _summary(chosen[name], by_factor(runs, name), sign, target) for name in names}
    return best, target


def _at_best_rate(grid: dict[float, list[Run]], sign: int) -> list[Run]:
    usable = [runs for runs in grid.values() if not math.isnan(final_score(runs))]
    # Of equal scores, the one nearest to the user's own rate.
    usable.sort(key=lambda runs: abs(math.log(runs[0].rate_factor)))
    return max(usable, key=lambda runs: sign * final_score(runs), default=[])


def _curve(runs: Sequence[Run]) -> tuple[float, ...]:
    return tuple(map(statistics.fmean, zip(*(run.scores for run in runs), strict=True)))


def _summary(runs: list[Run], grid: dict[float, list[Run]], sign: int, target: float) -> Best:
    if not runs:
        return Best()
    first, curve = runs[0], _curve(runs)
    # The median over all its epochs, which is proof against a late trace or a busy machine.
    pace = statistics.median(
        pace
        for each in grid.values()
        for run in each
        for pace in (np.diff(run.seconds, prepend=0) / np.diff(run.steps, prepend=0)).tolist()
    )
    reached = (
        n for n, score in zip(first.steps, curve, strict=True) if sign * (score - target) >= 0
    )
    steps, tests = next(reached, None), [r.test_score for r in runs if r.test_score is not None]
    return Best(
        rate_factor=first.rate_factor,
        learning_rate=first.learning_rate,
        score=curve[-1],
        spread=statistics.stdev(run.scores[-1] for run in runs) if len(runs) > 1 else None,
        seeds=len(runs),
        scores=curve,
        test_score=statistics.fmean(tests) if tests else None,
        seconds_per_step=pace,
        steps_to_target=steps,
        seconds_to_target=None if steps is None else steps * pace,
        at_edge=first.rate_factor in (min(grid), max(grid)),
    )
