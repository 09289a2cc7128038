"""A layer's state: the running averages of the mean and of Σ or G, and the G of inference."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bwref._arrays.checks import refuse
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.replicas import Replicas
from bwref._batch.settings import Settings
from bwref._batch.shrinkage import shrunk
from bwref._batch.steering import Steering, batch_weight, counted, steered, steering_shape
from bwref._matrices.moments import Moments
from bwref._matrices.solve import has_bounded_gain, whiten_groups, whitening_of_estimate
from bwref._naming import published_as
from bwref._passes import choose


class Statistics(NamedTuple):
    """What a training batch tells the moving average."""

    size: Array  # the number of samples
    mean: Array
    covariance: Any  # shrinkage and ridge included
    whitening: Any


@published_as("bwref.running")
class RunningState(NamedTuple):
    """The state of a `RunningEstimator`.

    Attributes:
        mean: Shape (features,).
        matrix: Each group's Σ (shrinkage and ridge included) or G; shape (groups, g, g). A smaller
            last group is padded as the identity, and ``method="bn"`` has groups of one feature.

    Example:
        >>> import bwref
        >>> state = bwref.RunningEstimator("zca", group_size=2).init([[0.0] * 5])
        >>> state.mean.shape, state.matrix.shape
        ((5,), (3, 2, 2))
    """

    mean: Any
    matrix: Any


@published_as("bwref.running")
class SteeredState(NamedTuple):
    """The state of a `RunningEstimator` with ``momentum="auto"``.

    Attributes:
        mean: As in `RunningState`, and so is ``matrix``.
        steering: What the average remembers of the recent batches; shape (7, features).

    Example:
        >>> import bwref
        >>> bwref.RunningEstimator("zca", momentum="auto").init([[0.0] * 5]).steering.shape
        (7, 5)
    """

    mean: Any
    matrix: Any
    steering: Any


State = RunningState | SteeredState


def state_from(mean: Array, matrix: Array, steering: Array | None = None) -> State:
    return RunningState(mean, matrix) if steering is None else SteeredState(mean, matrix, steering)


def initial_state(xp: Namespace, groups: Groups, like: Array) -> RunningState:
    zero = xp.array_like(0.0, like)
    mean = zero + xp.broadcast_to(zero, (groups.features,))
    return RunningState(mean, zero + xp.broadcast_to(xp.identity(groups.size, like), groups.shape))


class MovingAverage:
    """Moves a `State` towards each batch. An empty or non-finite batch changes nothing.

    ``fuse(function, *constants)`` may give a faster form of ``partial(function, xp, *constants)``.
    """

    def __init__(
        self, xp: Namespace, settings: Settings, fuse: Callable[..., Any] | None = None
    ) -> None:
        fuse = fuse or (lambda function, *constants: partial(function, xp, *constants))
        self._xp, self._settings = xp, settings
        whitens_fully = settings.shrinkage != "auto" and not has_bounded_gain(settings)
        self._move = fuse(_moved, settings.estimate, whitens_fully, settings.momentum)
        self._move_by_given_momentum = fuse(_moved, settings.estimate, whitens_fully)

    def update(self, state: State, batch: Statistics, replicas: Replicas | None = None) -> State:
        """The state after ``batch``.

        If the ``replicas`` each whitened their own batch, all take the same step, towards the
        average of their statistics weighted by their numbers of samples.
        """
        return self.moved(state, batch, replicas)[0]

    def moved(
        self,
        state: State,
        batch: Statistics,
        replicas: Replicas | None = None,
        momentum: Any = None,
    ) -> tuple[State, Array]:
        """`update`, and 1 if the batch was usable. An array as ``momentum`` replaces the usual."""
        xp, usual = self._xp, self._settings.momentum
        if momentum is None and xp.engine == "xla" and not isinstance(usual, str):
            # As a constant, each value of a schedule would be compiled anew, and then kept.
            momentum = xp.array_like(usual, batch.mean)
        move = self._move if momentum is None else partial(self._move_by_given_momentum, momentum)
        own = None if self._settings.synchronized else replicas
        result: tuple[State, Array] = move(*self._arguments(state, batch, own))
        return result

    def _arguments(
        self, state: State, batch: Statistics, replicas: Replicas | None
    ) -> tuple[State, Statistics, Array | None, Array]:
        """What `_moved` takes after its momentum."""
        xp, settings = self._xp, self._settings
        if settings.momentum == "auto" and not isinstance(state, SteeredState):
            raise ValueError(
                "`momentum='auto'` needs steering, which this state lacks since it was made for "
                "a fixed momentum. Give 'auto' to the constructor of the layer or the estimator."
            )
        # A non-finite sample, or an overflow, always reaches G. A finite G cannot overflow its sum.
        checksum = xp.sum(batch.whitening)
        if settings.momentum != "auto":
            unused = "whitening" if settings.estimate == "covariance" else "covariance"
            batch = batch._replace(**{unused: None})  # type: ignore[arg-type]
        if not replicas:
            return state, batch, None, checksum

        share = xp.where(xp.isfinite(checksum), batch.size, float("nan"))
        own = {name: x for name, x in batch._asdict().items() if name != "size" and x is not None}
        count, *totals = replicas.sum(xp, share, *(share * x for x in own.values()))
        averages = {name: total / count for name, total in zip(own, totals, strict=True)}
        batch = batch._replace(size=count, **averages)
        return state, batch, count / replicas.count, xp.sum(0 * averages[settings.estimate])


def _moved(
    xp: Namespace,
    estimate: str,
    whitens_fully: bool,
    momentum: Any,
    state: State,
    batch: Statistics,
    per_replica: Array | None,
    checksum: Array,
) -> tuple[State, Array]:
    """The state after one step, and 1 if the batch was usable or else 0.

    Args:
        momentum: A number, a scalar array, or "auto".
        per_replica: The samples that each replica shrank by, if ``batch`` is their average.
        checksum: A sum that is finite if the batch is.
    """
    count, mean, matrix = batch.size, batch.mean, getattr(batch, estimate)
    usable, is_auto = xp.isfinite(checksum) & (count > 0), isinstance(momentum, str)
    if estimate == "whitening":
        matrix = _damped(xp, count, state, RunningState(mean, matrix), is_auto or momentum > 0)

    of_mean, of_matrix, new_steering = momentum, momentum, None
    if isinstance(state, SteeredState):
        samples = count if per_replica is None else per_replica
        steering = counted(xp, Steering(*xp.unstack(state.steering)), samples, usable)
        if is_auto:
            own = (mean, batch.covariance, batch.whitening)
            steering = steered(xp, steering, *own, usable, whitens_fully=whitens_fully)
            of_mean = 1 - batch_weight(xp, steering)
            of_matrix = Groups.of(mean, matrix).stack(xp, of_mean)[..., None]
        new_steering = xp.stack(list(steering))

    def step(momentum: Array, old: Array, new: Array) -> Array:
        return xp.where(usable, momentum * old + (1 - momentum) * new, old)

    moved = (step(of_mean, state.mean, mean), step(of_matrix, state.matrix, matrix))
    return state_from(*moved, new_steering), xp.cast(usable, count.dtype)


def _damped(
    xp: Namespace, count: Array, average: State, batch: RunningState, averaging: Any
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
    """The state that batches with these moments, and of this count, would lead to."""
    count, mean, covariance = moments
    covariance = shrunk(xp, settings.shrinkage, Groups.of(mean, covariance), count, covariance)
    solved = whiten_groups(xp, settings, Moments(count, mean, covariance))
    averages_covariance = settings.estimate == "covariance"
    return RunningState(
        moments.mean, solved.covariance if averages_covariance else solved.whitening
    )


def estimated_whitening(xp: Namespace, settings: Settings, state: State) -> Array:
    """The G to use at inference."""
    matrix: Array = state.matrix
    if settings.estimate == "whitening":
        return matrix + 0  # A copy: a backward pass may need it after the state has been updated.
    groups = Groups.of(state.mean, matrix)
    if not xp.compiling:
        return whitening_of_estimate(xp, settings, groups, matrix)
    # Traced code derives G on every call, which one kernel does faster than fifty operations.
    choice = choose(xp, matrix, matrix.dtype, groups.size, needs_each_op=True)
    derive = choice.small_function(xp, groups, whitening_of_estimate, settings, groups)
    whitening: Array = derive(matrix)
    return whitening


class _Entry(NamedTuple):
    settings: Settings
    is_source: Callable[[Array], bool]
    whitening: Array


class RememberedWhitening:
    """`estimated_whitening`, derived again only when the settings or the running matrices differ.

    It goes by their values, since a framework has ways to write a variable that leave no trace.
    Being neither a variable nor a container, it is not saved with the layer.
    """

    def __init__(self) -> None:
        self._entry: _Entry | None = None

    def __call__(self, xp: Namespace, settings: Settings, state: State) -> Array:
        if settings.estimate == "whitening" or not xp.is_plain(state.matrix):
            return estimated_whitening(xp, settings, state)
        entry = self._entry  # Another thread may replace it.
        if entry and entry.settings == settings and entry.is_source(state.matrix):
            return entry.whitening
        whitening = estimated_whitening(xp, settings, state)
        if xp.is_plain(whitening):
            self._entry = _Entry(settings, xp.equality_test(state.matrix), whitening)
        return whitening


def check_variables(
    groups: Groups, weight: Array | None, bias: Array | None, state: State | None = None
) -> None:
    """Refuse what has been swapped for another shape, as by pruning."""
    vector = (groups.features,)
    rank = 1 if weight is None else len(weight.shape)
    needed = {
        "weight": (weight, {2: vector * 2, 3: groups.shape}.get(rank, vector)),
        "bias": (bias, vector),
    }
    if state:
        needed |= {"mean": (state.mean, vector), "matrix": (state.matrix, groups.shape)}
    if isinstance(state, SteeredState):
        needed["steering"] = (state.steering, steering_shape(groups.features))
    for name, (array, shape) in needed.items():
        if array is not None and tuple(map(int, array.shape)) != shape:
            raise refuse(f"{name}.shape", tuple(array.shape), f"{shape}, to fit the input")
