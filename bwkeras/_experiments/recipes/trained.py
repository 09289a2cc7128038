"""What the recipes that train share: running a plan, and comparing runs over seeds."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from matplotlib.figure import Figure

from bwkeras._experiments import UserError
from bwkeras._experiments.catalog import FEATURE_NOTES
from bwkeras._experiments.datasets import feeds
from bwkeras._experiments.recipes.base import Claim, Json, PaperRecipe, Table
from bwkeras._experiments.recipes.style import LEAST_ERROR
from bwkeras._experiments.recipes.verdicts import (
    Values,
    Verdict,
    every,
    exceeds,
    sampling_error,
    tally,
)
from bwkeras._experiments.training import devices, runs, sgd

Plan = dict[str, Json]
"""For each run's label, what it changes in the recipe's settings."""

CURVE = "train_curve"
"""A field for the speed of training: the geometric mean of the epochs' training errors."""

_NAMES = {CURVE: "mean training error over all epochs"}

_LEAST_INCEPTION_SCORE = 4
"""About half of what the paper's generators score."""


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
        note, feed = FEATURE_NOTES.get(settings.get("features", "")), workspace.feed
        sizes = {"test_examples": len(feed.data.test), "classes": feed.num_classes}
        return {"note": note, **sizes, "runs": results}

    def judged(numbers: Json) -> list[Claim]:
        if not (reason := _why_nothing_is_settled(numbers)):
            return claims(numbers)
        return [Claim(x.statement, None, f"{reason}; {x.evidence}") for x in claims(numbers)]

    return PaperRecipe(summary, scales[0], measure, judged, draw, table, scales[1])


def _why_nothing_is_settled(numbers: Json) -> str | None:
    if len(next(iter(numbers["runs"].values()))) < 2:
        return "one seed settles nothing"
    return "the models are too poor to judge" if are_poor(numbers, numbers["runs"]) else None


def are_poor(numbers: Json, labels: Iterable[str]) -> bool:
    """Whether some runs of `labels` finished, and none of them well enough to be judged."""
    every_run = (run for label in labels for run in numbers["runs"][label])
    finished = [run for run in every_run if not run["diverged_in_epoch"]]
    if numbers["note"]:  # which says how generators were scored
        is_poor = all(run["inception_score"] < _LEAST_INCEPTION_SCORE for run in finished)
    else:  # The best model must avoid half of the mistakes that guessing makes.
        halfway = (1 + 1 / numbers["classes"]) / 2
        is_poor = all(run["epochs"][-1]["test_accuracy"] < halfway for run in finished)
    return bool(finished) and is_poor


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
        if field == CURVE:
            errors = [max(100 * epoch["train_error"], LEAST_ERROR) for epoch in run["epochs"]]
            return statistics.geometric_mean(errors)
        return float(run[field] if field in run else 100 * run["epochs"][-1][field])

    return [final(run) for run in numbers["runs"][label]]


def gains(numbers: Json, label: str, field: str = "test_accuracy") -> Values:
    """By how much the estimate Σ is better than G, on the same weights."""
    both = (values(numbers, label, name) for name in (field, f"{field}_by_g"))
    return [_sign(field) * (by_sigma - by_g) for by_sigma, by_g in zip(*both, strict=True)]


def _sign(field: str) -> int:
    """1 if a higher value is better, and −1 if a lower one is."""
    return -1 if field in ("train_error", CURVE, "fid") else 1


def shown(seeds: Values) -> str:
    """The mean, and half of the distance from the least to the largest.

    >>> shown([1.0, 2.0, 6.0]), shown([1.0]), shown([1.0, math.nan])
    ('3.00 ± 2.50', '1.00', 'diverged')
    """
    if np.isnan(seeds).any():
        return "diverged"
    form = ".3f" if 0 < abs(np.mean(seeds)) < 0.1 else ".2f"
    spread = f" ± {np.ptp(seeds) / 2:{form}}" if len(seeds) > 1 else ""
    return f"{np.mean(seeds):{form}}{spread}"


def _error_of_test(numbers: Json, label: str, field: str, *accuracies: Values) -> float:
    """The test set's standard error of a difference in `field`, between runs like `label`."""
    if field != "test_accuracy":
        return 0.0
    used = numbers["runs"][label][0]["settings"]
    tested = sgd.examples_tested(numbers["test_examples"], used["batch_size"], used["steps"])
    return sampling_error(tested, *accuracies)


def error_of_gains(numbers: Json, label: str, field: str = "test_accuracy") -> float:
    both = (values(numbers, label, name) for name in (field, f"{field}_by_g"))
    return _error_of_test(numbers, label, field, *both)


def better(statement: str, numbers: Json, field: str, pairs: Iterable[tuple[str, str]]) -> Claim:
    """Whether the first run of every pair has the better `field`."""
    seeds = {label: values(numbers, label, field) for label in numbers["runs"]}

    def error(first: str, second: str) -> float:
        return _error_of_test(numbers, first, field, seeds[first], seeds[second])

    what = _NAMES.get(field, field.replace("_", " "))
    return ordered(statement, what, seeds, list(pairs), _sign(field), error)


def ordered(
    statement: str,
    what: str,
    seeds: Json,
    pairs: list[tuple[str, str]],
    sign: int,
    error: Callable[[str, str], float] = lambda *_: 0.0,
) -> Claim:
    """Whether the first name of every pair has the higher `seeds`, or with `sign` −1 the lower."""
    signed = {name: [sign * value for value in seeds[name]] for pair in pairs for name in pair}
    holds = every(exceeds(signed[a], signed[b], error(a, b)) for a, b in pairs)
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
    statement: str,
    numbers: Json,
    labels: Sequence[str],
    field: str = "test_accuracy",
    judge: Callable[[Iterable[Verdict]], Verdict] = every,
) -> Claim:
    """Whether the runs of `labels` do better by the estimate Σ than by G."""
    verdicts = [
        exceeds(gains(numbers, label, field), [0.0], error_of_gains(numbers, label, field))
        for label in labels
    ]
    return Claim(statement, judge(verdicts), tally(verdicts))


def unstable(statement: str, numbers: Json, labels: Iterable[str]) -> Claim:
    """Whether a run of `labels` met a value that is not finite."""
    results = [run for label in labels for run in numbers["runs"][label]]
    count = sum(run["status"] == "diverged" for run in results)
    return Claim(statement, count > 0, f"{count} of {len(results)} runs had a non-finite value")


def final_table(numbers: Json) -> Table:
    fields = (CURVE, "train_error", "test_accuracy")
    rows = [
        [label, *(shown(values(numbers, label, f)) for f in fields)] for label in numbers["runs"]
    ]
    return [["norm", "training error, % over all epochs", "at the end", "test accuracy, %"], *rows]
