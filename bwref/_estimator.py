"""The public running estimator."""

from typing import Any

from bwref import _running
from bwref._algorithm import Algorithm
from bwref._inputs import Input, read
from bwref._namespaces import Array
from bwref._running import RunningState
from bwref._settings import Settings, warn_if_few_samples


class RunningEstimator:
    """Population statistics for inference, as moving averages over training batches.

    Each batch moves the mean, and Σ or G, by ``new = momentum · old + (1 − momentum) · batch``.
    The estimator holds only settings. Its methods are pure functions of a `RunningState`, so
    they can be traced by ``jax.jit``.

    Args:
        method: As for `whiten`, and so are ``axis``, ``group_size``, ``epsilon`` and
            ``iterations``.
        estimate: ``"covariance"`` averages Σ and derives G from the average, which the paper
            finds more stable. ``"whitening"`` averages G itself.
        momentum: The weight on the old value, as in Keras: the paper's 1 − λ.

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
        self._settings = Settings(method, axis, group_size, epsilon, iterations, estimate, momentum)

    def init(self, x: Any) -> RunningState:
        """A zero mean and identity matrices, for batches like ``x``, whose values are not read."""
        xp, array, _ = read("x", x)
        return _running.initial_state(xp, self._settings.groups(array.shape), array)

    def update(self, state: RunningState, x: Any) -> RunningState:
        """The state after the batch ``x``. An empty or non-finite batch leaves it as it was."""
        given, algorithm, state = self._read(state, x)
        warn_if_few_samples(algorithm.samples.count, algorithm.groups, stacklevel=2)
        _, statistics = algorithm.prepare(given.array)
        return _running.updated_state(given.xp, self._settings, state, statistics)

    def whiten(self, state: RunningState, x: Any) -> Array:
        """``(x − mean) Gᵀ`` by the estimated statistics, with no second ridge."""
        given, algorithm, (mean, matrix) = self._read(state, x)
        whitening = _running.estimated_whitening(given.xp, self._settings, algorithm.groups, matrix)
        return given.result(algorithm.infer(given.array, mean, whitening))

    def _read(self, state: RunningState, x: Any) -> tuple[Input, Algorithm, RunningState]:
        given = read("x", x)
        algorithm = Algorithm(given.xp, self._settings, given.array)
        mean = given.companion("state.mean", state.mean, (algorithm.groups.features,))
        matrix = given.companion("state.matrix", state.matrix, algorithm.groups.shape)
        return given, algorithm, RunningState(mean, matrix)
