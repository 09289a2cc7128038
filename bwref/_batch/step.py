"""A layer's step, as pure functions. A framework's layer holds the variables and calls these.

Each looks up the `Plan` for its arguments, and runs it.

All arrays are of one library and floating-point dtype, apart from the boolean mask. But where
that is float32, ``x`` may have one of the namespace's ``half_types``, and the output then has too.

- ``weight`` is None, a scale (d,), a coloring (d, d) or each group's coloring (groups, g, g).
- ``bias`` is None or a shift (d,).
- ``mask`` marks the samples to keep. It has the shape of ``x`` without the feature axis, or the
  first axes of that. The other samples come out as the shift.
- ``replicas`` are those that run this step together, or None if one program sees the whole batch.
"""

from functools import partial

from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.replicas import Replicas
from bwref._batch.checks import check_variables
from bwref._batch.plan import plan_for
from bwref._batch.running import RunningState, State, Statistics, estimated_whitening
from bwref._batch.settings import Settings
from bwref._matrices.moments import Moments


def train(
    xp: Namespace,
    settings: Settings,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    state: State,
    mask: Array | None = None,
    replicas: Replicas | None = None,
) -> tuple[Array, State]:
    """The output by the batch's own statistics, and the state after it. All replicas get one state.

    The framework differentiates the output by the analytic backward pass.
    """
    plan = plan_for(xp, settings, x, weight, bias, mask, state, own_gradient=True)
    y, statistics = xp.run_step(partial(plan.train, replicas=replicas), x, weight, bias, mask)
    return y, plan.average.update(state, statistics, replicas)


def whiten_batch(
    xp: Namespace,
    settings: Settings,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    replicas: Replicas | None = None,
) -> tuple[Array, Statistics]:
    """`train` with no running state: the output, and the statistics that it went by."""
    plan = plan_for(xp, settings, x, weight, bias, mask, own_gradient=True)
    return xp.run_step(partial(plan.train, replicas=replicas), x, weight, bias, mask)


def infer(
    xp: Namespace,
    settings: Settings,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    state: State,
    mask: Array | None = None,
    whitening: Array | None = None,
) -> Array:
    """The output by the running statistics. Pass ``whitening`` if their G is at hand already."""
    if whitening is None:
        check_variables(settings.groups(x.shape), None, None, state)
        whitening = estimated_whitening(xp, settings, state)
    plan = plan_for(xp, settings, x, weight, bias, mask, RunningState(state.mean, whitening))
    y: Array = xp.run_step(
        lambda *given: (plan.infer(*given), None), x, state.mean, whitening, weight, bias, mask
    )[0]
    return y


def measure(xp: Namespace, settings: Settings, x: Array, mask: Array | None = None) -> Moments:
    """The moments that a step would take of this batch."""
    passes = plan_for(xp, settings, x, mask=mask).passes
    return xp.run_step(lambda x, mask: (None, passes.measure(x, mask)[0].joined()), x, mask)[1]
