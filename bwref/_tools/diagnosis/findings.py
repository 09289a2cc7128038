"""From a layer's activations to what is reported of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import numpy as compat_numpy
from numpy.typing import NDArray

from bwref._analysis.snd import disturbance
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._batch.running import estimated_whitening, state_of
from bwref._batch.settings import DEFAULT_GROUP_SIZE, DEFAULT_METHOD
from bwref._matrices.moments import Moments
from bwref._naming import published_as
from bwref._tools.diagnosis import advice, conditioning, pictures
from bwref._tools.diagnosis.advice import Candidate, Suggestion
from bwref._tools.diagnosis.observer import Observer
from bwref._tools.diagnosis.pictures import Scatter, Spectrum
from bwref._tools.views import NormView

SHIFT_LIMIT = 1.2
"""A variance shift beyond this is flagged."""

_DROPOUT_LIMIT = 1.1
"""Dropout is blamed for a flagged shift if turning it on changes the variance by this much."""

_xp = Namespace(compat_numpy, "cpu")

_STALE_LIMIT = 0.1
"""A share of the output that is flagged, beyond what the sampling error explains."""


class Staleness(NamedTuple):
    """The root mean square errors that the moving mean and G cause, over that of the output."""

    mean: float
    matrix: float
    flagged: bool


@published_as("bwref.findings")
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
    # The pickles of versions 0.1 and 0.2 lack these fields.
    matrix_shift: float | None = None
    spectra: tuple[Spectrum, ...] | None = None
    scatters: tuple[Scatter, ...] | None = None


def examine(name: str, observer: Observer, snd_correction: float, batches: float) -> LayerReport:
    """The report on a layer. The different examples that it has seen would fill ``batches``."""
    norm, width = observer.norm, observer.width
    settings, groups = norm.settings, Groups(width, norm.groups.size)
    _, mean, (covariance,) = observer.moments
    variance = np.diag(covariance) + settings.epsilon
    whitening, moving_variance = norm.whitening()[: groups.count], norm.variance()
    right = _right_whitening(norm, groups, observer.moments)

    halves = [each.covariance[0] for each in observer.halves.values()]
    before = conditioning.measure(covariance, halves, rounding=observer.rounding, mean=mean)

    def condition_after(groups: Groups, whitening: Array) -> float:
        whole, *parts = (_transformed(groups, whitening, each) for each in (covariance, *halves))
        return conditioning.measure(whole, parts, most_axes=before.rank).condition

    if moving_variance is None:
        # Only G was averaged, so compare the output's variance with what the right G would give.
        shift = _shift(*(np.diag(_transformed(groups, g, covariance)) for g in (whitening, right)))
    else:
        shift = _shift(variance, moving_variance[:width])
    noisy = (observer.moments_with_dropout or observer.moments).covariance
    dropout_shift = _shift(variance, np.einsum("gii->gi", noisy).ravel() + settings.epsilon)
    feels_dropout = dropout_shift > _DROPOUT_LIMIT
    cause = "dropout" if feels_dropout else "statistics"
    stale = _staleness(observer, groups, (whitening, right), batches)

    candidates = tuple(
        _candidate(*key, np.stack(outputs), snd_correction)
        for key, outputs in observer.outputs.items()
    )
    samples = float(np.mean(observer.samples))
    units = np.sqrt(np.outer(variance, variance))
    standardized = conditioning.measure(
        covariance / units, [each / units for each in halves], rounding=observer.rounding
    )
    suggestion = advice.suggest(candidates, standardized, feels_dropout=feels_dropout)

    def candidate(method: str, size: int) -> tuple[Groups, Array]:
        """Its G for all the data, shrunk as for one batch."""
        usual = observer.moments._replace(count=np.asarray(samples))
        return Groups(width, size), observer.whitening(method, size, usual)

    whitened = [("bn", 1), *((DEFAULT_METHOD, size) for size in observer.sizes)]
    spectra = [pictures.spectrum(None, 1, covariance, before.rank)] + [
        pictures.spectrum(*each, _transformed(*candidate(*each), covariance), before.rank)
        for each in (*whitened, ("zca", observer.sizes[-1]))
    ]
    reached = condition_after(*candidate(suggestion.method, suggestion.group_size))
    return LayerReport(
        name=name,
        method=settings.method,
        group_size=groups.size,
        features=observer.features,
        samples=samples,
        samples_per_feature=samples / observer.features,
        rank=before.rank,
        condition_before=before.condition,
        condition_after=condition_after(groups, whitening),
        variance_shift=shift,
        mean_shift=stale.mean,
        matrix_shift=stale.matrix,
        dropout_shift=dropout_shift,
        shift_cause=cause if shift > SHIFT_LIMIT or stale.flagged else None,
        candidates=candidates,
        suggestion=replace(suggestion, condition=reached),
        spectra=tuple(spectra),
        scatters=pictures.scatters(observer.outputs, min(DEFAULT_GROUP_SIZE, width)),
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


def _right_whitening(norm: NormView, groups: Groups, real: Moments) -> NDArray[Any]:
    """The G that recalibration would give. ``real`` has the first features, as one group."""
    xp, samples = namespace_of(real.mean), norm.usual_samples()
    blocks = groups.from_block_diagonal(xp, real.covariance, groups.whole)
    settings = norm.training_settings(samples)
    state = state_of(xp, settings, Moments(np.asarray(samples), real.mean, blocks))
    return np.asarray(estimated_whitening(xp, settings, state))


def _staleness(
    observer: Observer, groups: Groups, whitenings: Sequence[NDArray[Any]], batches: float
) -> Staleness:
    """Compare the moving G with the right one, which are the two ``whitenings``.

    The different examples that the ``observer`` has seen would fill so many ``batches``.
    """
    norm, real = observer.norm, observer.moments
    xp = namespace_of(real.mean)
    blocks = np.asarray(groups.from_block_diagonal(xp, real.covariance, groups.whole))
    # In units of the deviations, so that no feature's unit matters.
    deviations = np.sqrt(np.einsum("gii->gi", blocks) + norm.settings.epsilon + 1e-30)[:, None]
    correlations = blocks / deviations / deviations.swapaxes(1, 2)
    moving, right = (_without_rotation(each * deviations) for each in whitenings)

    def total_variance(matrices: NDArray[Any]) -> float:
        return max(float(np.sum(matrices @ correlations * matrices)), 0.0)

    # The floor keeps the shares finite for an output that does not vary.
    scale = max(total_variance(right), 1e-3 * groups.features)

    def distance(others: NDArray[Any]) -> float:
        apart = np.asarray(groups.stack(xp, others - real.mean)) / deviations[:, 0]
        return float(np.sqrt(np.sum((right @ apart[..., None]) ** 2) / len(others) / scale))

    of_mean = distance(norm.mean()[None, : groups.features])
    of_matrix = (total_variance(moving - right) / scale) ** 0.5
    # The real mean's standard error. That of G grows with the group, as √g / 2 times this.
    sampling_error = distance(np.stack(observer.means)) / batches**0.5
    flagged = (
        of_mean > _STALE_LIMIT + 2 * sampling_error
        or of_matrix > _STALE_LIMIT + max(2, groups.size**0.5) * sampling_error
    )
    return Staleness(of_mean, of_matrix, flagged)


def _without_rotation(matrices: NDArray[Any]) -> NDArray[Any]:
    """``√(Gᵀ G)``. PCA's axes turn by chance, which says nothing of the statistics' age."""
    _, values, rows = np.linalg.svd(np.nan_to_num(matrices))
    return np.asarray(rows.swapaxes(1, 2) * values[:, None] @ rows)
