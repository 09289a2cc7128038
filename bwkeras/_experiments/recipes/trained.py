"""What the recipes that train share: running a plan, and comparing runs over seeds."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from matplotlib.figure import Figure

from bwkeras._experiments import UserError
from bwkeras._experiments.catalog import FEATURE_NOTES
from bwkeras._experiments.datasets import feeds
from bwkeras._experiments.recipes.base import Claim, Json, PaperRecipe, Table
from bwkeras._experiments.training import devices, runs

Plan = dict[str, Json]
"""For each run's label, what it changes in the recipe's settings."""

Values = Sequence[float]
"""One number for each seed; NaN where the run diverged."""


def recipe(
    summary: str,
    scales: tuple[Json, Json],
    plan: Callable[[Json], Plan],
    claims: Callable[[Json], list[Claim]],
    draw: Callable[[Json], Figure],
    table: Callable[[Json], Table] | None = None,
) -> PaperRecipe:
    """A recipe that trains every run of `plan(settings)` with each seed."""

    def measure(settings: Json, first_seed: int) -> Json:
        settings = {**settings, "policy": devices.resolve(settings["policy"])}
        workspace = runs.Workspace(settings)
        planned = {label: settings | changes for label, changes in plan(settings).items()}
        for run in planned.values():
            _check(run, workspace.feed)
        train = runs.train_gan if "features" in settings else runs.train_classifier
        results: Json = {label: [] for label in planned}
        # A seed at a time, so that an interrupted recipe has whole comparisons.
        for seed in range(first_seed, first_seed + settings["seeds"]):
            for label, run in planned.items():
                results[label].append(
                    train(workspace, run | {"seed": seed}, f"{label}, seed {seed}")
                )
        return {"note": FEATURE_NOTES.get(settings.get("features", "")), "runs": results}

    return PaperRecipe(summary, scales[0], measure, claims, draw, table, scales[1])


def _check(run: Json, feed: feeds.BatchSource) -> None:
    if (needed := run["batch_size"] * run.get("n_dis", 1)) > feed.size:
        raise UserError(
            f"a step takes {needed} samples, but there are only {feed.size} for training: "
            "lower the batch size with --set"
        )
    if "features" in run and run["image_size"] % 8:
        raise UserError(f"a GAN's image_size must be a multiple of 8, not {run['image_size']}")
    if "features" in run and feed.shape[-1] not in (1, 3):
        raise UserError(f"a GAN's images must have 1 or 3 channels, not {feed.shape[-1]}")


def values(numbers: Json, label: str, field: str) -> Values:
    """A run's final value of `field`, with shares as percentages."""

    def final(run: Json) -> float:
        if run["diverged_in_epoch"]:
            return math.nan
        return float(run[field] if field in run else 100 * run["epochs"][-1][field])

    return [final(run) for run in numbers["runs"][label]]


def gains(numbers: Json, label: str, field: str = "test_accuracy") -> Values:
    """By how much the estimate Σ is better than G, on the same weights."""
    both = (values(numbers, label, name) for name in (field, f"{field}_by_g"))
    return [_sign(field) * (by_sigma - by_g) for by_sigma, by_g in zip(*both, strict=True)]


def _sign(field: str) -> int:
    """1 if a higher value is better, and −1 if a lower one is."""
    return -1 if field in ("train_error", "fid") else 1


def shown(seeds: Values) -> str:
    """The mean, and half of the distance from the least to the largest.

    >>> shown([1.0, 2.0, 6.0]), shown([1.0]), shown([1.0, math.nan])
    ('3.00 ± 2.50', '1.00', 'diverged')
    """
    if np.isnan(seeds).any():
        return "diverged"
    return f"{np.mean(seeds):.2f}" + (f" ± {np.ptp(seeds) / 2:.2f}" if len(seeds) > 1 else "")


def exceeds(first: Values, second: Values) -> bool | None:
    """Whether the first mean is higher, or None if they differ by no more than the seeds do.

    A run that diverged loses.

    >>> exceeds([5, 6], [1, 2]), exceeds([2, 6], [1, 2]), exceeds([math.nan], [1])
    (True, None, False)
    """
    failed = [bool(np.isnan(seeds).any()) for seeds in (first, second)]
    if any(failed):
        return None if all(failed) else failed[1]
    margin = np.mean(first) - np.mean(second)
    return None if abs(margin) <= max(np.ptp(first), np.ptp(second)) else bool(margin > 0)


def every(verdicts: Iterable[bool | None]) -> bool | None:
    """False if any is, and otherwise a tie if any is."""
    verdicts = list(verdicts)
    return False if False in verdicts else None if None in verdicts else True


def better(statement: str, numbers: Json, field: str, pairs: Iterable[tuple[str, str]]) -> Claim:
    """Whether the first run of every pair has the better `field`."""
    seeds = {label: values(numbers, label, field) for label in numbers["runs"]}
    return ordered(statement, field.replace("_", " "), seeds, list(pairs), _sign(field))


def ordered(
    statement: str, what: str, seeds: Json, pairs: list[tuple[str, str]], sign: int
) -> Claim:
    """Whether the first name of every pair has the higher `seeds`, or with `sign` −1 the lower."""
    signed = {name: [sign * value for value in seeds[name]] for pair in pairs for name in pair}
    holds = every(exceeds(signed[first], signed[second]) for first, second in pairs)
    evidence = ", ".join(f"{name} {shown(seeds[name])}" for name in signed)
    return Claim(statement, holds, f"{what}: {evidence}")


def grouped(numbers: Json, name_of: Callable[[str], str]) -> dict[str, list[str]]:
    """The labels of the runs, by the name that `name_of` gives each."""
    groups: dict[str, list[str]] = {}
    for label in numbers["runs"]:
        groups.setdefault(name_of(label), []).append(label)
    return groups


def best_of(numbers: Json, name_of: Callable[[str], str], field: str) -> Json:
    """The numbers with only the best run of each name, by the mean of `field`."""

    def signed_mean(label: str) -> float:
        mean = float(np.mean(values(numbers, label, field)))
        return -math.inf if math.isnan(mean) else _sign(field) * mean

    best = {
        name: max(labels, key=signed_mean) for name, labels in grouped(numbers, name_of).items()
    }
    return {**numbers, "runs": {name: numbers["runs"][label] for name, label in best.items()}}


def covariance_wins(
    statement: str, numbers: Json, labels: Sequence[str], field: str = "test_accuracy"
) -> Claim:
    """Whether every run of `labels` does better by the estimate Σ than by G."""
    verdicts = [exceeds(gains(numbers, label, field), [0.0]) for label in labels]
    counts = [verdicts.count(verdict) for verdict in (True, None, False)]
    return Claim(statement, every(verdicts), "Σ wins {}, ties {} and loses {}".format(*counts))


def unstable(statement: str, numbers: Json, labels: Iterable[str]) -> Claim:
    """Whether a run of `labels` met a value that is not finite."""
    results = [run for label in labels for run in numbers["runs"][label]]
    count = sum(run["status"] == "diverged" for run in results)
    return Claim(statement, count > 0, f"{count} of {len(results)} runs had a non-finite value")


def final_table(numbers: Json) -> Table:
    fields = ("train_error", "test_accuracy")
    rows = [
        [label, *(shown(values(numbers, label, f)) for f in fields)] for label in numbers["runs"]
    ]
    return [["norm", "training error, %", "test accuracy, %"], *rows]
