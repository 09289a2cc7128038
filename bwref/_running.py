"""Running averages of the mean and of Σ or G, for use at inference."""

from typing import NamedTuple

from bwref import _matrices
from bwref._algorithm import Statistics
from bwref._groups import Groups
from bwref._moments import Pool
from bwref._namespaces import Array, Namespace
from bwref._settings import Settings


class RunningState(NamedTuple):
    """The state of a `RunningEstimator`.

    Attributes:
        mean: Shape (features,).
        matrix: Each group's Σ (ridge included) or G; shape (groups, g, g). A smaller last group
            is padded as the identity, and ``method="bn"`` has groups of one feature.

    Example:
        >>> import bwref
        >>> state = bwref.RunningEstimator("zca", group_size=2).init([[0.0] * 5])
        >>> state.mean.shape, state.matrix.shape
        ((5,), (3, 2, 2))
    """

    mean: Array
    matrix: Array


def initial_state(xp: Namespace, groups: Groups, like: Array) -> RunningState:
    zero = xp.scalar(0.0, like)
    mean = zero + xp.broadcast_to(zero, (groups.features,))
    return RunningState(mean, zero + xp.broadcast_to(xp.identity(groups.size, like), groups.shape))


def updated_state(
    xp: Namespace,
    settings: Settings,
    state: RunningState,
    batch: Statistics,
    pool: Pool | None = None,
) -> RunningState:
    """One step of the moving average. An empty or non-finite batch changes nothing.

    Given ``pool``, replicas that each whitened their own batch take the same step, towards the
    average of their statistics weighted by their numbers of samples.
    """
    count, mean = batch.count, batch.mean
    matrix = batch.covariance if settings.estimate == "covariance" else batch.whitening
    # A non-finite sample, or an overflow, always reaches G.
    finite = xp.all(xp.isfinite(batch.whitening))
    if pool:
        share = xp.where(finite, count, float("nan"))
        count, mean, matrix = pool(share, share * mean, share * matrix)
        mean, matrix = mean / count, matrix / count
        finite = xp.all(xp.isfinite(matrix))
    usable = finite & (count > 0)

    def step(old: Array, new: Array) -> Array:
        return xp.where(usable, settings.momentum * old + (1 - settings.momentum) * new, old)

    return RunningState(step(state.mean, mean), step(state.matrix, matrix))


def estimated_whitening(xp: Namespace, settings: Settings, groups: Groups, matrix: Array) -> Array:
    """The G to use at inference."""
    if settings.estimate == "whitening":
        return matrix
    return _matrices.solve_estimate(xp, settings.kernel, groups, matrix, settings.iterations)
