"""How far a norm's moving statistics move its output from where the real ones would put it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import namespace_of
from bwref._batch.running import estimated_whitening, state_of
from bwref._matrices.moments import Moments
from bwref._tools.diagnosis.observer import Observer
from bwref._tools.views import NormView

LIMIT = 0.1
"""A share of the output that is flagged, once the luck of the examples has been allowed for."""


class Staleness(NamedTuple):
    """The root mean square errors that the moving mean and G cause, over that of the output."""

    mean: float
    matrix: float
    flagged: bool


def right_whitening(norm: NormView, groups: Groups, real: Moments) -> NDArray[Any]:
    """The G that recalibration would give. ``real`` has the first features, as one group."""
    xp, samples = namespace_of(real.mean), norm.usual_samples()
    blocks = groups.from_block_diagonal(xp, real.covariance, groups.whole)
    settings = norm.training_settings(samples)
    state = state_of(xp, settings, Moments(np.asarray(samples), real.mean, blocks))
    return np.asarray(estimated_whitening(xp, settings, state))


def measure(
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
    luck = distance(np.stack(observer.means)) / batches**0.5
    flagged = of_mean > LIMIT + 2 * luck or of_matrix > LIMIT + max(2, groups.size**0.5) * luck
    return Staleness(of_mean, of_matrix, flagged)


def _without_rotation(matrices: NDArray[Any]) -> NDArray[Any]:
    """``√(Gᵀ G)``. PCA's axes turn by chance, which says nothing of the statistics' age."""
    _, values, rows = np.linalg.svd(np.nan_to_num(matrices))
    return np.asarray(rows.swapaxes(1, 2) * values[:, None] @ rows)
