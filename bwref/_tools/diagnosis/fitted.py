"""Whether the output of a `Whitening` or a `PatchWhitening` is anywhere near white."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._naming import published_as

_VARIANCE_LIMIT = 3
"""A largest variance beyond this factor from 1 is flagged."""

_MOST_ROWS, _MOST_ENTRIES = 1024, 2**24


@published_as("bwref.fitted_findings")
@dataclass(frozen=True)
class FittedReport:
    """One fitted layer. `Report` defines each field."""

    name: str
    variance: float
    offset: float
    flagged: bool


class FittedObserver:
    """Keeps some rows of a layer's output, in two halves that share no example."""

    def __init__(self, batches: int, rng: np.random.Generator) -> None:
        self._halves: tuple[list[NDArray[Any]], ...] = ([], [])
        self._batches, self._rng, self._centers = batches, rng, True

    def add(self, rows: NDArray[Any], half: int, *, centers: bool) -> None:
        most = min(_MOST_ROWS, _MOST_ENTRIES // rows.shape[1])
        self._halves[half].append(self._rng.permutation(rows)[: -(-most // self._batches)])
        self._centers = centers

    def examine(self, name: str) -> FittedReport | None:
        """None if it has seen too little, or values that are not finite."""
        if not all(self._halves):
            return None
        first, second = (np.concatenate(half, dtype=np.float64) for half in self._halves)
        both = np.concatenate([first, second])
        if min(len(first), len(second)) < 2 or not np.isfinite(both).all():
            return None
        # The axis comes from one half and its variance from the other, so chance adds nothing.
        # A layer that does not centre whitens the second moments about zero.
        first, second = (half - self._centers * half.mean(axis=0) for half in (first, second))
        axis = np.linalg.svd(first, full_matrices=False)[2][0]
        variance, offset = float(np.mean((second @ axis) ** 2)), float(np.linalg.norm(both.mean(0)))
        # The first half's axis may be one outlier's, which the second half lacks.
        spread = both.var(axis=0)
        variance = max(variance, min(float(spread.max()), 1.0))
        # With few rows a variance is uncertain, and with many features so is the mean's length.
        limit = _VARIANCE_LIMIT * (1 + 30 / len(second))
        is_off_centre = self._centers and offset > 1 + 3 * np.sqrt(spread.sum() / len(both))
        # Shrinkage leaves some variances above 1, but not their mean.
        is_too_wide = variance > limit and spread.mean() > 1.1
        return FittedReport(
            name, variance, offset, bool(is_off_centre or is_too_wide or variance < 1 / limit)
        )
