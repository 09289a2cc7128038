"""Running averages of the mean and of Σ or G, for use at inference."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.replicas import Replicas
from bwref._batch.settings import Settings
from bwref._matrices.moments import Moments
from bwref._matrices.solve import solve, solve_estimate


class Statistics(NamedTuple):
    """What a training batch tells the moving average."""

    size: Array  # the number of samples
    mean: Array
    covariance: Array  # ridge included
    whitening: Array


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

    mean: Any
    matrix: Any


def initial_state(xp: Namespace, groups: Groups, like: Array) -> RunningState:
    zero = xp.array_like(0.0, like)
    mean = zero + xp.broadcast_to(zero, (groups.features,))
    return RunningState(mean, zero + xp.broadcast_to(xp.identity(groups.size, like), groups.shape))


class MovingAverage:
    """Moves a `RunningState` towards each batch. An empty or non-finite batch changes nothing.

    ``fuse(function, *constants)`` may give a faster form of ``partial(function, xp, *constants)``.
    """

    def __init__(
        self, xp: Namespace, settings: Settings, fuse: Callable[..., Any] | None = None
    ) -> None:
        fuse = fuse or (lambda function, *constants: partial(function, xp, *constants))
        self._xp, self._settings = xp, settings
        self._move = fuse(_moved, settings.estimate, settings.momentum)
        self._move_by_given_momentum = fuse(_moved, settings.estimate)

    def update(
        self, state: RunningState, batch: Statistics, replicas: Replicas | None = None
    ) -> RunningState:
        """The state after ``batch``.

        If the ``replicas`` each whitened their own batch, all take the same step, towards the
        average of their statistics weighted by their numbers of samples.
        """
        own = None if self._settings.synchronized else replicas
        new: RunningState = self._move(state, *self._target(batch, own))[0]
        return new

    def update_and_count(
        self, state: RunningState, batch: Statistics, seen: Array, *, cumulative: bool
    ) -> tuple[RunningState, Array]:
        """`update` for a layer that has counted ``seen`` usable batches, and the new count.

        A ``cumulative`` average weighs them all alike, in place of the settings' momentum.
        """
        xp, target = self._xp, self._target(batch, None)
        if cumulative:
            before = xp.cast(seen, batch.mean.dtype)
            state, moved = self._move_by_given_momentum(before / (before + 1), state, *target)
        else:
            state, moved = self._move(state, *target)
        return state, seen + xp.cast(moved, seen.dtype)

    def _target(
        self, batch: Statistics, replicas: Replicas | None
    ) -> tuple[RunningState, Array, Array]:
        """The state to move towards, its number of samples, and a sum that is finite if it is."""
        xp, count, mean = self._xp, batch.size, batch.mean
        matrix = batch.covariance if self._settings.estimate == "covariance" else batch.whitening
        # A non-finite sample, or an overflow, always reaches G. A finite G cannot overflow its sum.
        checksum = xp.sum(batch.whitening)
        if replicas:
            share = xp.where(xp.isfinite(checksum), count, float("nan"))
            count, mean, matrix = replicas.sum(xp, share, share * mean, share * matrix)
            mean, matrix = mean / count, matrix / count
            checksum = xp.sum(0 * matrix)
        return RunningState(mean, matrix), count, checksum


def _moved(
    xp: Namespace,
    estimate: str,
    momentum: Array | float,
    state: RunningState,
    batch: RunningState,
    count: Array,
    checksum: Array,
) -> tuple[RunningState, Array]:
    """The state after one step, and 1 if the batch was usable or else 0."""
    usable, (mean, matrix) = xp.isfinite(checksum) & (count > 0), batch
    if estimate == "whitening":
        matrix = _damped(xp, count, state, batch, momentum > 0)

    def step(old: Array, new: Array) -> Array:
        return xp.where(usable, momentum * old + (1 - momentum) * new, old)

    new = RunningState(step(state.mean, mean), step(state.matrix, matrix))
    return new, xp.cast(usable, count.dtype)


def _damped(
    xp: Namespace, count: Array, average: RunningState, batch: RunningState, averaging: Any
) -> Array:
    """A batch's G, drawn towards the average if the batch is short and its G far larger.

    The G of a short batch reaches 1 / √ε, so one would outweigh hundreds of full batches. If all
    are that short, the average catches up with them, and from then on they count in full.
    """
    # Directions without variance dominate the norm of every G. So also compare what the two do to
    # a vector that lies where the data varies: the batch's mean less the running mean.
    groups = Groups.of(*batch)
    probe = groups.stack(xp, batch.mean - average.mean)[..., None, :]

    def ratio(own: Array, usual: Array) -> Array:
        own, usual = (xp.sum(x * x, axis=(-2, -1), keepdims=True) for x in (own, usual))
        return own / xp.where(usual > 0, usual, 1.0)

    probed = (xp.sum(g * probe, axis=-1, keepdims=True) for g in (batch.matrix, average.matrix))
    by_norm, by_probe = ratio(batch.matrix, average.matrix), ratio(*probed) / 8
    excess = xp.where(by_probe > by_norm, by_probe, by_norm)
    suspect = (excess > 2) & (count < max(2 * groups.size, 8)) & averaging
    step = 4 / (excess + 2) * (batch.matrix - average.matrix)
    return xp.where(suspect, average.matrix + step, batch.matrix)


def state_of(xp: Namespace, settings: Settings, moments: Moments) -> RunningState:
    """The state that batches with these moments would lead to."""
    solved = solve(xp, settings, moments)
    averages_covariance = settings.estimate == "covariance"
    return RunningState(
        moments.mean, solved.covariance if averages_covariance else solved.whitening
    )


def estimated_whitening(xp: Namespace, settings: Settings, state: RunningState) -> Array:
    """The G to use at inference."""
    matrix: Array = state.matrix
    if settings.estimate == "whitening":
        return matrix + 0  # A copy: a backward pass may need it after the state has been updated.
    return solve_estimate(xp, settings, Groups.of(state.mean, matrix), matrix)
