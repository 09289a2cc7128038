"""The running statistics of a layer, for users' own arrays."""

from dataclasses import asdict
from typing import Any

from bwref._arrays.inputs import Input, read
from bwref._batch import step
from bwref._batch.running import State, SteeredState, initial_state, state_from
from bwref._batch.settings import Settings, warn_if_few_samples
from bwref._batch.steering import steering_shape
from bwref._batch.step import plan_for
from bwref._naming import published_as


@published_as("bwref.estimator")
class RunningEstimator:
    """Population statistics for inference, as moving averages over training batches.

    Each batch moves the mean, and Σ or G, by ``new = momentum · old + (1 − momentum) · batch``.
    The estimator holds only settings. Its methods are pure functions of a `RunningState`, so
    they can be traced by ``jax.jit``.

    Args:
        method: As for `whiten`, and so are ``axis``, ``group_size``, ``epsilon``,
            ``iterations`` and ``shrinkage``.
        estimate: ``"covariance"`` averages Σ and derives G from the average, which the paper
            finds more stable. ``"whitening"`` averages G itself, and gives less weight to a short
            batch whose G is far above the average.
        momentum: The weight on the old value, as in Keras: the paper's 1 − λ. With ``"auto"``
            it is 0.9 to 0.99 while the batches differ only by chance, and falls as far as 0 while
            they drift one way. The state is then a `SteeredState`.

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
        momentum: float | str = 0.9,
        axis: int = -1,
        group_size: int | None = None,
        epsilon: float = 1e-3,
        iterations: int = 5,
        shrinkage: float | str | None = 0,
    ) -> None:
        self._settings = Settings(
            method, axis, group_size, epsilon, iterations, shrinkage, estimate, momentum
        )

    def init(self, x: Any) -> State:
        """A zero mean and identity matrices, for batches like ``x``, whose values are not read."""
        xp, array, _ = read("x", x)
        state = initial_state(xp, groups := self._settings.groups(array.shape), array)
        if self._settings.momentum != "auto":
            return state
        return SteeredState(
            *state, 0 * xp.broadcast_to(state.mean, steering_shape(groups.features))
        )

    def update(self, state: State, x: Any) -> State:
        """The state after the batch ``x``. An empty or non-finite batch leaves it as it was."""
        given, state = self._read(state, x)
        warn_if_few_samples(self._settings, given.array.shape)
        plan = plan_for(given.xp, self._settings, given.array, state=state)
        _, statistics = given.xp.run_step(lambda x: (None, plan.prepare(x)[1]), given.array)
        return plan.average.update(state, statistics)

    def whiten(self, state: State, x: Any) -> Any:
        """``(x − mean) Gᵀ`` by the estimated statistics, with no second ridge."""
        given, state = self._read(state, x)
        return given.result(step.infer(given.xp, self._settings, given.array, None, None, state))

    def _read(self, state: State, x: Any) -> tuple[Input, State]:
        given = read("x", x)
        groups = self._settings.groups(given.array.shape)
        mean = given.companion("state.mean", state.mean, (groups.features,))
        matrix = given.companion("state.matrix", state.matrix, groups.shape)
        steering = getattr(state, "steering", None)
        if steering is not None:
            steering = given.companion("state.steering", steering, steering_shape(groups.features))
        return given, state_from(mean, matrix, steering)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_settings": asdict(self._settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state["_settings"]  # The first release pickled the `Settings` object itself.
        settings = Settings(**(stored if isinstance(stored, dict) else vars(stored)))
        vars(self).update(state, _settings=settings)
