"""Whether a claim holds (True), fails (False) or is unsettled (None). A lead needs a margin."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Verdict = bool | None

Values = Sequence[float]
"""One number for each seed; NaN where the run diverged."""


def beyond(lead: float, standard_error: float, spread: float = 0.0) -> Verdict:
    """A lead counts if it exceeds two standard errors, and the ``spread`` of the seeds.

    >>> beyond(3, 1), beyond(1, 1), beyond(-3, 1), beyond(3, 1, spread=4)
    (True, None, False, None)
    """
    return bool(lead > 0) if abs(lead) > max(2 * standard_error, spread) else None


def exceeds(first: Values, second: Values, standard_error: float = 0.0) -> Verdict:
    """Whether the first mean is higher, `beyond` the range of either's seeds.

    A run that diverged loses.

    >>> exceeds([5, 6], [1, 2]), exceeds([2, 6], [1, 2]), exceeds([math.nan, 9], [1, 2])
    (True, None, False)
    """
    failed = [bool(np.isnan(seeds).any()) for seeds in (first, second)]
    if any(failed):
        return None if all(failed) else failed[1]
    spread = max(np.ptp(first), np.ptp(second))
    return beyond(float(np.mean(first) - np.mean(second)), standard_error, spread)


def sampling_error(examples: int, *accuracies: Values) -> float:
    """The standard error that a test set gives a difference of accuracies, all in percent.

    It takes them for independent, and so errs high for models that make the same mistakes.

    >>> round(sampling_error(10_000, [90, 90], [90, 90]), 2)
    0.42
    """
    means = [float(np.mean(each)) for each in accuracies]
    return math.sqrt(sum(mean * (100 - mean) for mean in means) / examples)


def every(verdicts: Iterable[Verdict]) -> Verdict:
    """For a claim about each of several cases: it fails if any does, and holds if all do."""
    verdicts = list(verdicts)
    return False if False in verdicts else None if None in verdicts else True


def mostly(verdicts: Iterable[Verdict]) -> Verdict:
    """For a trend over a grid: it fails if any case does, and holds if most cases do."""
    verdicts = list(verdicts)
    return False if False in verdicts else 2 * verdicts.count(True) > len(verdicts) or None


def tally(verdicts: Sequence[Verdict]) -> str:
    counts = [verdicts.count(verdict) for verdict in (True, None, False)]
    return "{} for, {} unsettled and {} against".format(*counts)
