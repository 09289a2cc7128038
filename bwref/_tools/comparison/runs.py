"""What each run found, and each norm's best rate."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bwref._naming import published_as

BASELINE = "bn"

SAMPLE_SIZE = 4096
"""How many training examples the statistics are recalibrated on, before each score."""


@published_as("bwref.runs")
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


@published_as("bwref.runs")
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


class Epoch(NamedTuple):
    steps: int
    seconds: float  # of training, without recalibration and validation
    score: float  # on the validation data
    # These two tell which way a score improves, where the user has not said.
    training_loss: float = 0.0
    training_score: float = 0.0

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.score + self.training_loss)


@dataclass
class Trial:
    """All that is measured in a run, filled in as it trains. `Run` is what the user gets of it."""

    name: str
    factor: float
    seed: int
    epochs: list[Epoch] = field(default_factory=list)
    test_score: float | None = None
    jackknife: tuple[float, ...] = ()
    """The final score without each part of the validation data, which all runs divide alike."""
    standard_error: float = 0.0
    """That of the final score, for a run that has no ``jackknife``."""
    examples: int = 0
    """How many the validation data holds."""

    def as_run(self, rate: float) -> Run:
        """``rate`` is the learning rate that the factor multiplies."""
        return Run(
            name=self.name,
            rate_factor=self.factor,
            learning_rate=float(f"{self.factor * rate:.12g}"),
            seed=self.seed,
            diverged=self.epochs[-1].diverged,
            scores=tuple(epoch.score for epoch in self.epochs),
            steps=tuple(itertools.accumulate(epoch.steps for epoch in self.epochs)),
            seconds=tuple(itertools.accumulate(epoch.seconds for epoch in self.epochs)),
            test_score=self.test_score,
        )


def direction(trials: Sequence[Trial], rises: bool | None) -> bool:
    """Whether a higher score is better: ``rises``, or else whether it rose as the loss fell."""
    if rises is not None:
        return rises
    epochs = [epoch for trial in trials for epoch in trial.epochs if not epoch.diverged]
    if len(epochs) < 2:
        return False
    pairs = np.array([(epoch.training_loss, epoch.training_score) for epoch in epochs])
    # By ranks, so that one run with a huge loss does not decide.
    loss, score = pairs.argsort(axis=0, kind="stable").argsort(axis=0).T
    return bool(np.sum((loss - loss.mean()) * score) < 0)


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


def longest(runs: Sequence[Run]) -> Run:
    return max(runs, key=lambda run: len(run.scores))


def _curve(runs: Sequence[Run]) -> tuple[float, ...]:
    """The mean score after each epoch. A seed that stopped early stays at its last."""
    return tuple(
        statistics.fmean(run.scores[min(epoch, len(run.scores) - 1)] for run in runs)
        for epoch in range(len(longest(runs).scores))
    )


def _summary(runs: list[Run], grid: dict[float, list[Run]], sign: int, target: float) -> Best:
    if not runs:
        return Best()
    first, curve = longest(runs), _curve(runs)
    # The median over all its epochs, which is proof against a late trace or a busy machine.
    pace = statistics.median(
        float(seconds / steps)
        for each in grid.values()
        for run in each
        for seconds, steps in np.diff([run.seconds, run.steps], prepend=0).T
        if steps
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
