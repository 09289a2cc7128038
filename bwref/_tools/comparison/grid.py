"""Running every norm at every rate and seed, on a grid that grows around each best rate."""

import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bwref._arrays.checks import refuse
from bwref._tools.comparison.runs import Epoch, Trial, best_of_each, by_factor, direction

_STEP = 3
"""A rate that is added lies this factor beyond the edge of the grid."""


def checked_factors(rate_factors: Any) -> list[float]:
    factors = list(rate_factors) if isinstance(rate_factors, Iterable) else [rate_factors]
    positive = all(isinstance(f, numbers.Real) and 0 < float(f) < math.inf for f in factors)
    if not (factors and positive):
        raise refuse("rate_factors", rate_factors, "one or more positive numbers")
    return sorted(set(map(float, factors)))


def search(
    train: Callable[[Trial, Callable[[Epoch], None]], None],
    names: Sequence[str],
    factors: Sequence[float],
    *,
    seeds: int,
    max_extra_rates: int,
    metric: str,
    rises: bool | None,
    verbose: bool,
) -> tuple[list[Trial], int]:
    """The finished trials, and how many were planned, which is more after an interrupt.

    ``train(trial, report)`` reports each epoch as it ends, and fills in the trial's last fields.
    """
    finished: list[Trial] = []
    # The norms take turns, so that an interrupt or a busy spell treats them alike.
    pending, planned = [(name, factor) for factor in factors for name in names], 0
    try:
        for _ in range(1 + (max_extra_rates if len(factors) > 1 else 0)):
            planned += len(pending) * seeds
            for seed, (name, factor) in itertools.product(range(seeds), pending):
                trial = Trial(name, factor, seed)
                label = f"Run {len(finished) + 1} of {planned}: {name}, rate × {factor:.3g}"
                progress = _Progress(trial, f"{label}, seed {seed}", metric, verbose)
                train(trial, progress.add)
                finished.append(trial)
                progress.end()
            pending = _beyond_the_edges(finished, direction(finished, rises))
    except KeyboardInterrupt:
        if not finished:
            raise
    return finished, planned


def _beyond_the_edges(trials: Sequence[Trial], rises: bool) -> list[tuple[str, float]]:
    """The next factor of each norm whose best is its highest or its lowest, or that has none."""
    runs, wanted = [trial.as_run(math.nan) for trial in trials], []
    for name, best in best_of_each(runs, 1 if rises else -1)[0].items():
        tried = by_factor(runs, name)
        if best.rate_factor == max(tried):
            wanted.append((name, max(tried) * _STEP))
        elif best.at_edge or not best.seeds:
            wanted.append((name, min(tried) / _STEP))
    return wanted


class _Progress:
    """Adds each epoch to a trial, and prints it: over the last one, or in a file on a new line."""

    def __init__(self, trial: Trial, label: str, metric: str, verbose: bool) -> None:
        self._epochs, self._label, self._metric = trial.epochs, label, metric
        self._verbose = verbose
        self._live = verbose and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        if self._live:
            print(label, end="", flush=True)

    def add(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)
        score = "diverged" if epoch.diverged else f"{self._metric} {epoch.score:#.4g}"
        line = f"{self._label}, epoch {len(self._epochs)}: "
        if self._live:
            print(f"\r{line}{score.ljust(len(self._metric) + 10)}", end="", flush=True)
        elif self._verbose:
            print(line + score, flush=True)

    def end(self) -> None:
        if self._live:
            print()
