"""Running averages of the mean and of Σ or G, for use at inference."""

from dataclasses import asdict
from typing import Any, NamedTuple

from bwref._arrays.groups import Groups
from bwref._arrays.inputs import Input, read
from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.replicas import Replicas
from bwref._batch.algorithm import Algorithm, Statistics
from bwref._batch.settings import Settings, warn_if_few_samples
from bwref._matrices.moments import Moments
from bwref._matrices.solve import solve, solve_estimate
from bwref._passes import run_small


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


def updated_state(
    xp: Namespace,
    settings: Settings,
    state: RunningState,
    batch: Statistics,
    replicas: Replicas | None = None,
) -> RunningState:
    """One step of the moving average. An empty or non-finite batch changes nothing.

    Given ``replicas`` that each whitened their own batch, all take the same step, towards
    the average of their statistics weighted by their numbers of samples.
    """
    return moved_state(xp, settings, state, batch, settings.momentum, replicas)[0]


def moved_state(
    xp: Namespace,
    settings: Settings,
    state: RunningState,
    batch: Statistics,
    momentum: Array | float,
    replicas: Replicas | None = None,
) -> tuple[RunningState, Array]:
    """`updated_state` by a momentum that may vary from step to step, and 1 if it moved."""
    count, mean = batch.size, batch.mean
    matrix = batch.covariance if settings.estimate == "covariance" else batch.whitening
    # A non-finite sample, or an overflow, always reaches G. A finite G is too small to overflow.
    total = xp.sum(batch.whitening)
    if replicas:
        share = xp.where(xp.isfinite(total), count, float("nan"))
        count, mean, matrix = replicas.sum(xp, share, share * mean, share * matrix)
        mean, matrix = mean / count, matrix / count
        total = xp.sum(0 * matrix)
    arguments = (settings.estimate, momentum, state, RunningState(mean, matrix), count, total)
    return run_small(xp, matrix, Groups.of(*state), _moved, *arguments)


def _moved(
    xp: Namespace,
    estimate: str,
    momentum: Array | float,
    state: RunningState,
    batch: RunningState,
    count: Array,
    total: Array,
) -> tuple[RunningState, Array]:
    usable, (mean, matrix) = xp.isfinite(total) & (count > 0), batch
    if estimate == "whitening":
        matrix = _damped(xp, count, state, batch, momentum > 0)

    def step(old: Array, new: Array) -> Array:
        return xp.where(usable, momentum * old + (1 - momentum) * new, old)

    return RunningState(step(state.mean, mean), step(state.matrix, matrix)), xp.cast(
        usable, count.dtype
    )


def _damped(
    xp: Namespace, count: Array, average: RunningState, batch: RunningState, averaging: Any
) -> Array:
    """A batch's G, drawn towards the average if the batch is short and its G far larger.

    The G of a short batch reaches 1 / √ε, so one would outweigh hundreds of full batches. If all
    are that short, the average catches up with them, and from then on they count in full.
    """
    # A direction without variance has a large gain in every G, which hides the others in a norm. So
    # the two also get a vector that varies as the data does: the error of the batch's mean.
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


class RunningEstimator:
    """Population statistics for inference, as moving averages over training batches.

    Each batch moves the mean, and Σ or G, by ``new = momentum · old + (1 − momentum) · batch``.
    The estimator holds only settings. Its methods are pure functions of a `RunningState`, so
    they can be traced by ``jax.jit``.

    Args:
        method: As for `whiten`, and so are ``axis``, ``group_size``, ``epsilon`` and
            ``iterations``.
        estimate: ``"covariance"`` averages Σ and derives G from the average, which the paper
            finds more stable. ``"whitening"`` averages G itself, and gives less weight to a short
            batch whose G is far above the average.
        momentum: The weight on the old value, as in Keras: the paper's 1 − λ.

    Short batches:
        The G of a short batch, such as an epoch's last, can be hundreds of times the usual. So with
        ``estimate="whitening"`` and groups of g, a batch of fewer than ``max(2g, 8)`` samples has
        its weight multiplied by ``4 / (r + 2)`` if r > 2. Here r is how many times larger ``‖G‖²``
        is than the average's, or an eighth of that ratio for ``‖G (batch mean − moving mean)‖²``.
        If all batches are that short, the average catches up within about 100 steps. A full batch
        of identical samples still spoils the average of G. The default estimate is safe from both.

    Example:
        >>> import numpy as np
        >>> batches = 3 * np.random.default_rng(0).normal(size=(100, 256, 4))
        >>> estimator = RunningEstimator("zca")
        >>> state = estimator.init(batches[0])
        >>> for batch in batches:
        ...     state = estimator.update(state, batch)
        >>> estimator.whiten(state, [[3.0, -3.0, 6.0, 9.0]]).round().tolist()
        [[1.0, -1.0, 2.0, 3.0]]
    """

    def __init__(
        self,
        method: str,
        *,
        estimate: str = "covariance",
        momentum: float = 0.9,
        axis: int = -1,
        group_size: int | None = None,
        epsilon: float = 1e-3,
        iterations: int = 5,
    ) -> None:
        self._settings = Settings(
            method=method,
            axis=axis,
            group_size=group_size,
            epsilon=epsilon,
            iterations=iterations,
            estimate=estimate,
            momentum=momentum,
        )

    def init(self, x: Any) -> RunningState:
        """A zero mean and identity matrices, for batches like ``x``, whose values are not read."""
        xp, array, _ = read("x", x)
        return initial_state(xp, self._settings.groups(array.shape), array)

    def update(self, state: RunningState, x: Any) -> RunningState:
        """The state after the batch ``x``. An empty or non-finite batch leaves it as it was."""
        given, algorithm, state = self._read(state, x)
        warn_if_few_samples(self._settings, given.array.shape)
        _, statistics = given.xp.run_step(lambda x: (None, algorithm.prepare(x)[1]), given.array)
        return updated_state(given.xp, self._settings, state, statistics)

    def whiten(self, state: RunningState, x: Any) -> Any:
        """``(x − mean) Gᵀ`` by the estimated statistics, with no second ridge."""
        given, algorithm, state = self._read(state, x)
        whitening = estimated_whitening(given.xp, self._settings, state)
        y, _ = given.xp.run_step(
            lambda *arrays: (algorithm.infer(*arrays), None), given.array, state.mean, whitening
        )
        return given.result(y)

    def _read(self, state: RunningState, x: Any) -> tuple[Input, Algorithm, RunningState]:
        given = read("x", x)
        algorithm = Algorithm(given.xp, self._settings, given.array)
        mean = given.companion("state.mean", state.mean, (algorithm.groups.features,))
        matrix = given.companion("state.matrix", state.matrix, algorithm.groups.shape)
        return given, algorithm, RunningState(mean, matrix)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_settings": asdict(self._settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state["_settings"]  # The first release pickled the `Settings` object itself.
        settings = Settings(**(stored if isinstance(stored, dict) else vars(stored)))
        vars(self).update(state, _settings=settings)
