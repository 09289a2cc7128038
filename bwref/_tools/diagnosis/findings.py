"""From a layer's activations to what is reported of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._analysis.snd import disturbance
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, namespace_of
from bwref._tools.diagnosis import advice, conditioning, staleness
from bwref._tools.diagnosis.advice import Candidate, Suggestion
from bwref._tools.diagnosis.observer import Observer

SHIFT_LIMIT = 1.2
"""A variance shift beyond this is flagged."""

_DROPOUT_LIMIT = 1.1
"""Dropout is blamed for a flagged shift if turning it on changes the variance by this much."""

_xp = namespace_of(np.zeros(()))


@dataclass(frozen=True)
class LayerReport:
    """One call of one norm layer. `Report` defines each field."""

    name: str
    method: str
    group_size: int
    features: int
    samples: float
    samples_per_feature: float
    rank: int
    condition_before: float
    condition_after: float
    variance_shift: float
    mean_shift: float
    dropout_shift: float
    shift_cause: str | None
    candidates: tuple[Candidate, ...]
    suggestion: Suggestion
    matrix_shift: float | None = None  # The pickles of versions 0.1 and 0.2 lack it.


def examine(name: str, observer: Observer, snd_correction: float, batches: float) -> LayerReport:
    """The report on a layer. The different examples that it has seen would fill ``batches``."""
    norm, width = observer.norm, observer.width
    settings, groups = norm.settings, Groups(width, norm.groups.size)
    _, mean, (covariance,) = observer.moments
    variance = np.diag(covariance) + settings.epsilon
    whitening, moving_variance = norm.whitening()[: groups.count], norm.variance()
    right = staleness.right_whitening(norm, groups, observer.moments)

    halves = [each.covariance[0] for each in observer.halves.values()]
    before = conditioning.measure(covariance, halves, rounding=observer.rounding, mean=mean)
    whitened = _transformed(groups, whitening, covariance)
    whitened_halves = [_transformed(groups, whitening, each) for each in halves]
    after = conditioning.measure(whitened, whitened_halves, most_axes=before.rank)
    if moving_variance is None:
        # Only G was averaged, so compare the output's variance with what the right G would give.
        shift = _shift(np.diag(whitened), np.diag(_transformed(groups, right, covariance)))
    else:
        shift = _shift(variance, moving_variance[:width])
    noisy = (observer.moments_with_dropout or observer.moments).covariance
    dropout_shift = _shift(variance, np.einsum("gii->gi", noisy).ravel() + settings.epsilon)
    feels_dropout = dropout_shift > _DROPOUT_LIMIT
    cause = "dropout" if feels_dropout else "statistics"
    stale = staleness.measure(observer, groups, (whitening, right), batches)

    candidates = tuple(
        _candidate(*key, np.stack(outputs), snd_correction)
        for key, outputs in observer.outputs.items()
    )
    samples = float(np.mean(observer.samples))
    units = np.sqrt(np.outer(variance, variance))
    standardized = conditioning.measure(
        covariance / units, [each / units for each in halves], rounding=observer.rounding
    )
    return LayerReport(
        name=name,
        method=settings.method,
        group_size=groups.size,
        features=observer.features,
        samples=samples,
        samples_per_feature=samples / observer.features,
        rank=before.rank,
        condition_before=before.condition,
        condition_after=after.condition,
        variance_shift=shift,
        mean_shift=stale.mean,
        matrix_shift=stale.matrix,
        dropout_shift=dropout_shift,
        shift_cause=cause if shift > SHIFT_LIMIT or stale.flagged else None,
        candidates=candidates,
        suggestion=advice.suggest(candidates, standardized, feels_dropout=feels_dropout),
    )


def _transformed(groups: Groups, whitening: Array, covariance: Array) -> Any:
    """``G Σ Gᵀ``."""
    return groups.apply(
        _xp, whitening, _xp.matrix_transpose(groups.apply(_xp, whitening, covariance))
    )


def _shift(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The larger total of two lists of variances over the smaller, kept finite for JSON.

    Each feature counts in units of its own two variances, so that a large one hides no other.
    """
    units = np.maximum(first + second, 1e-30)
    totals = np.maximum([np.sum(first / units), np.sum(second / units)], 1e-30)
    return float(totals.max() / totals.min())


def _candidate(method: str, group_size: int, outputs: NDArray[Any], correction: float) -> Candidate:
    measured = disturbance(_xp, outputs, np.zeros(0, np.intp))
    # Distances from the mean of few batches are short by the usual factor.
    snd = measured.snd * correction * (len(outputs) / (len(outputs) - 1)) ** 0.5
    return Candidate(method, group_size, snd, snd / measured.scale if snd else 0.0)
