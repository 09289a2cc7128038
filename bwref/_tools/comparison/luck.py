"""How much a score owes to the choice of the validation examples."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

PARTS = 32
"""The validation data is dealt into this many parts, to see how much a score depends on each."""


def jackknife_of_mean(scores: NDArray[Any]) -> tuple[float, ...]:
    """The mean of the examples' scores without each part of them in turn."""
    part = np.arange(len(scores)) % PARTS
    sums, counts = np.bincount(part, scores), np.bincount(part)
    return tuple(((sums.sum() - sums) / (len(scores) - counts)).tolist())


def guessed_error(score: float, examples: int) -> float:
    """The standard error of a score of which only the number of examples is known.

    A share or a percentage of the examples, such as an accuracy, has the binomial error. Any other
    score is taken for a mean of values that vary by as much as their own size, as losses do.
    """
    for whole in (1, 100):
        share, count = score / whole, score / whole * examples
        if 0 <= share <= 1 and math.isclose(count, round(count), rel_tol=1e-6):
            return whole * math.sqrt(share * (1 - share) / examples)
    return abs(score) / math.sqrt(examples)
