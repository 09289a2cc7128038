"""The paper's Algorithm 1 and its backward pass, as every layer runs them.

A framework's layer holds the variables, and calls `train` or `infer`. Each looks up the `Plan` for
its arguments, and runs it. `bwref.reference` has the same mathematics in its plain form.

A step is four passes over the activations, which are in `bwref._passes`, with work on the small
matrices between them. Rows are samples. With ``M = W G``, five products touch the activations::

    measure           S = xcᵀ xc / m
        matrices_from         G from S, once it is shrunk, and M
    apply             y = xc Mᵀ + b

    reduce            dM = dyᵀ xc
        matrix_gradients      dW and dS from dM
    input_gradient    dx = (dy − mean dy) M + xc (dS + dSᵀ) / m

All arrays are of one library and floating-point dtype, apart from the boolean mask. But where
that is float32, ``x`` may have one of the namespace's ``half_types``, and the output then has too.

- ``weight`` is None, a scale (d,), a coloring (d, d) or each group's coloring (groups, g, g).
- ``bias`` is None or a shift (d,).
- ``mask`` marks the samples to keep. It has the shape of ``x`` without the feature axis, or the
  first axes of that. The other samples come out as the shift.
- ``replicas`` are those that run this step together, or None if one program sees the whole batch.
"""

import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.nests import unflatten
from bwref._arrays.replicas import Replicas
from bwref._batch.recovery import blocks_of, combine, combine_backward
from bwref._batch.running import (
    MovingAverage,
    RunningState,
    State,
    Statistics,
    check_variables,
    estimated_whitening,
)
from bwref._batch.settings import Settings, check_mask
from bwref._batch.shrinkage import shrunk
from bwref._matrices.moments import Moments, SplitMoments, across_replicas, divisor
from bwref._matrices.solve import has_bounded_gain, whiten_groups, whiten_groups_backward
from bwref._passes import SWITCH, ChainedStep, Choice, Held, chain_step, choose

_MOST_PLANS = 512
_plans: dict[Any, "Plan"] = {}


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
    wide = widened_for_kernels(xp, settings, x)
    plan = plan_for(xp, settings, wide, weight, bias, mask, state, own_gradient=True)
    y, state, _ = plan.train_and_average(wide, weight, bias, mask, state, replicas)
    return xp.cast(y, x.dtype), state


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


def widened_for_kernels(xp: Namespace, settings: Settings, x: Array) -> Array:
    """``x`` in float32 if it is in half precision, and only that keeps it from the C++ kernels."""
    if x.dtype not in xp.half_types:
        return x
    size, needs_each_op = settings.groups(x.shape).size, xp.recorded_by(x) == "tracer"
    choice = choose(xp, x, xp.float32, size, axis=settings.axis, needs_each_op=needs_each_op)
    return xp.cast(x, xp.float32) if choice.name.startswith("cpu") else x


def plan_for(
    xp: Namespace,
    settings: Settings,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    state: State | None = None,
    *,
    own_gradient: bool = False,
) -> "Plan":
    """The plan for arrays like these. They are checked, and the kernels chosen, only once.

    Eager code finds its plan again in the next step. Traced code keeps it in the trace.

    ``own_gradient`` promises that autograd sees the plan only through `Plan.train`. Only then
    can kernels run on arrays that are being differentiated.
    """
    arrays = (x, weight, bias, mask, *(state or ()))
    recorder = xp.recorded_by(arrays)
    needs_each_op = recorder == "tracer" or (recorder == "autograd" and not own_gradient)
    key = None
    if recorder != "tracer" and not xp.compiling:
        kinds = [None if each is None else (tuple(each.shape), each.dtype) for each in arrays]
        key = (xp, settings, needs_each_op, os.environ.get(SWITCH), *kinds)
        if plan := _plans.get(key):
            return plan

    check_mask(settings, x, mask)
    check_variables(settings.groups(x.shape), weight, bias, state)
    # A kernel trusts its operands' types, so a variable in any other than float32 decides.
    variables = [each for each in (weight, bias, *(state or ())) if each is not None]
    dtype = next((each.dtype for each in variables if each.dtype != xp.float32), x.dtype)
    plan = _new_plan(xp, settings, x, weight, dtype, needs_each_op=needs_each_op)
    if key:
        if len(_plans) >= _MOST_PLANS:  # as when every batch has another length
            _plans.clear()
        _plans[key] = plan
    return plan


def _new_plan(
    xp: Namespace, settings: Settings, x: Array, weight: Any, dtype: Any, *, needs_each_op: bool
) -> "Plan":
    """Choose the kernels. ``dtype`` and ``needs_each_op`` are for `choose`."""
    groups, pick = settings.groups(x.shape), partial(choose, xp, x, needs_each_op=needs_each_op)
    width, narrow = blocks_of(groups, weight).size, has_bounded_gain(settings)
    choice = pick(dtype, width, axis=settings.axis, narrow=narrow)
    # The small matrices of a half-precision batch are in float32, and so can still be fused.
    for_small = pick(xp.float32 if dtype in xp.half_types else dtype, groups.size)
    # PyTorch cannot see into a kernel, so its second derivatives need a plan without any.
    runner, plain = choice.runner or for_small.runner, None
    if runner and not (runner.is_differentiable or needs_each_op):
        plain = _new_plan(xp, settings, x, weight, dtype, needs_each_op=True)
    return Plan(xp, settings, x, weight, choice, for_small, plain)


class Matrices(NamedTuple):
    """The small matrices that the output and the backward pass need."""

    whitening: Array  # G
    combined: Array  # M = W G
    of_method: Any  # what the method saved for its own backward pass


class Saved(NamedTuple):
    """What the output and the backward pass are computed from. Only ``held`` is large."""

    held: Held
    moments: SplitMoments
    matrices: Matrices
    weight: Array | None
    bias: Array | None


class Plan:
    """Whitening and recovery for batches like ``x`` and weights like ``weight``.

    It keeps no array, so all layers of one kind share it. The arguments of its
    methods are those of `train`. ``choice`` runs the passes, and ``for_small`` the work between.

    Attributes:
        passes: The four passes over the activations.
        average: What moves the running statistics.
    """

    def __init__(
        self,
        xp: Namespace,
        settings: Settings,
        x: Array,
        weight: Array | None,
        choice: Choice,
        for_small: Choice,
        without_kernels: "Plan | None" = None,
    ) -> None:
        self._xp, self._settings, self._without_kernels = xp, settings, without_kernels
        self.groups = groups = settings.groups(x.shape)
        self.passes = choice.passes(xp, x, settings.axis, groups, blocks_of(groups, weight))
        small = partial(for_small.small_function, xp, groups)
        # With no momentum in them, these two need no new recording when it follows a schedule.
        without_momentum = replace(settings, momentum=0)
        self._matrices_from = small(matrices_from, without_momentum)
        self._matrix_gradients = small(matrix_gradients, without_momentum)
        self.average = MovingAverage(xp, settings, small)

        self._runner = runner = choice.runner
        can_chain = runner and runner.takes_chains and groups.size > 1 and 0 not in tuple(x.shape)
        self._untried_runner = runner if can_chain else None
        self._chained_step: ChainedStep | None = None

    def train(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
        replicas: Replicas | None = None,
    ) -> tuple[Array, Statistics]:
        """Whiten by the batch's own statistics, with `backward` as the framework's gradient."""
        replicas = replicas if self._settings.synchronized else None
        saved, statistics = self.prepare(x, weight, bias, mask, replicas)

        def gradients(dy: Array, saved: Saved) -> tuple[Array, ...]:
            return _present(self.backward(dy, saved, replicas))

        y = self._xp.with_gradient(self.output, gradients, _present((x, weight, bias)), saved)
        return self._xp.always_reached(y) if replicas else y, statistics

    def train_and_average(
        self,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        mask: Array | None,
        state: State,
        replicas: Replicas | None = None,
        momentum: Array | None = None,
    ) -> tuple[Array, State, Array]:
        """`train`, and what `MovingAverage.moved` makes of its statistics."""
        xp, plain = self._xp, self._without_kernels
        is_simple = mask is None and momentum is None and not replicas
        if not (chained := is_simple and self._chained((x, weight, bias), state)):
            y, statistics = xp.run_step(
                partial(self.train, replicas=replicas), x, weight, bias, mask
            )
            return y, *self.average.moved(state, statistics, replicas, momentum)

        has_weight, has_bias = weight is not None, bias is not None

        def gradients(dy: Array, saved: tuple[Array, ...]) -> tuple[Array, ...]:
            if not plain or xp.recorded_by((dy, saved)) == "nothing":
                return chained.backward(*saved, dy)[:-1]
            primals = saved[0], saved[1] if has_weight else None, saved[-2] if has_bias else None
            return _present(plain.backward(dy, plain.prepare(*primals)[0]))

        primals = _present((xp.contiguous(x), weight, bias))
        *outputs, packed = chained.forward(*primals, *state)
        # The gradient's rule outlives the step, so it must not keep the output alive.
        y = xp.with_gradient(lambda _: outputs.pop(0), gradients, primals, (*primals, packed))
        result: tuple[Array, State, Array] = unflatten(chained.structure, [y, *outputs])
        return result

    def _chained(self, primals: tuple[Any, ...], state: State) -> ChainedStep | None:
        """The step as one kernel forward and one backward, unless it needs more than kernels."""
        if runner := self._untried_runner:
            layout, step = (self.groups, self._settings.axis), (_whole_step, self._settings)
            self._chained_step = chain_step(runner, *layout, *step, primals, state)
            self._untried_runner = None
        return self._chained_step

    def prepare(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
        replicas: Replicas | None = None,
    ) -> tuple[Saved, Statistics]:
        """All of the forward pass but its last product."""
        xp = self._xp
        moments, held = self.passes.measure(x, mask)
        if replicas:
            moments, step = across_replicas(xp, moments, replicas)
            held = self.passes.recenter(held, step)
        mean, covariance, matrices = self._matrices_from(moments, weight)
        statistics = (moments.size, mean, covariance, matrices.whitening)
        saved = Saved(held, moments, matrices, weight, bias)
        return saved, Statistics(*map(xp.stop_gradient, statistics))

    def output(self, saved: Saved) -> Array:
        return self.passes.apply(saved.held, saved.matrices.combined, saved.bias)

    def backward(
        self, dy: Array, saved: Saved, replicas: Replicas | None = None
    ) -> tuple[Array, Array | None, Array | None]:
        """dy -> (dx, d_weight, d_bias). The last two cover this replica's samples only."""
        xp, plain = self._xp, self._without_kernels
        if plain and xp.recorded_by((dy, saved.held, saved.weight)) != "nothing":
            return plain.backward(dy, self._prepared_again(plain, saved, replicas), replicas)

        (total, kept, d_combined), held = self.passes.reduce(dy, saved.held)
        arguments = (saved.moments.size, saved.matrices, saved.weight, kept, d_combined)
        if replicas:
            # They exchange their sums halfway, which no kernel can do.
            gradients = matrix_gradients(xp, self._settings, *arguments, replicas)
        else:
            gradients = self._matrix_gradients(*arguments)
        d_weight, d_covariance, offset = gradients
        dx = self.passes.input_gradient(held, saved.matrices.combined, d_covariance, offset)
        dx = xp.always_reached(dx) if replicas else dx
        return dx, d_weight, None if saved.bias is None else total

    def _prepared_again(self, plain: "Plan", saved: Saved, replicas: Replicas | None) -> Saved:
        """``saved`` by the ``plain`` plan, so that the framework knows how it came from x."""
        held, moments, _, weight, bias = saved
        if self._runner:
            return plain.prepare(held.x, weight, bias, held.mask, replicas)[0]
        return saved._replace(matrices=plain._matrices_from(moments, weight)[-1])

    def infer(
        self,
        x: Array,
        mean: Array,
        whitening: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
    ) -> Array:
        """Whiten by given statistics."""
        combined = combine(self._xp, self.groups, whitening, weight)
        return self.passes.apply(self.passes.hold(x, mean, mask), combined, bias)


def _present(arrays: tuple[Array | None, ...]) -> tuple[Array, ...]:
    return tuple([each for each in arrays if each is not None])


def _whole_step(
    linker: Any, settings: Settings, x: Array, weight: Any, bias: Any, state: State
) -> tuple[Any, Any]:
    """`Plan.train_and_average` and its backward pass, for `chain_step` to record."""
    plan = Plan(linker, settings, x, weight, linker, linker)
    saved, statistics = plan.prepare(x, weight, bias)
    outputs = (plan.output(saved), *plan.average.moved(state, statistics))
    return outputs, lambda dy: plan.backward(dy, saved)


def matrices_from(
    xp: Namespace, settings: Settings, split: SplitMoments, weight: Array | None
) -> tuple[Array, Array, Matrices]:
    """Between `measure` and `apply`: the mean, Σ with its shrinkage and ridge, and G and M."""
    samples, mean, measured = split.joined()
    groups = Groups.of(mean, measured)
    moments = Moments(samples, mean, shrunk(xp, settings.shrinkage, groups, samples, measured))
    covariance, whitening, saved = whiten_groups(xp, settings, moments)
    combined = combine(xp, groups, whitening, weight)
    return mean, covariance, Matrices(whitening, combined, saved)


def matrix_gradients(
    xp: Namespace,
    settings: Settings,
    samples: Array,
    matrices: Matrices,
    weight: Array | None,
    dy_total: Array,
    d_combined: Array,
    replicas: Replicas | None = None,
) -> tuple[Array | None, Array, Array]:
    """Between `reduce` and `input_gradient`: dW, ``(dS + dSᵀ) / m``, and the offset of dx."""
    whitening, combined, saved = matrices
    groups, blocks = Groups.of(dy_total, whitening), Groups.of(dy_total, combined)
    d_whitening, d_weight = combine_backward(xp, groups, d_combined, whitening, weight)
    if replicas:
        d_whitening, dy_total = replicas.sum(xp, d_whitening, dy_total)
    m = divisor(xp, samples)
    d_shrunk = whiten_groups_backward(xp, settings, groups, d_whitening / m, saved)
    d_covariance = shrunk(xp, settings.shrinkage, groups, samples, d_shrunk)
    return d_weight, d_covariance, gradient_offset(xp, blocks, dy_total / m, combined)


def gradient_offset(xp: Namespace, blocks: Groups, mean: Array, matrices: Array) -> Array:
    """Centring dy would be one more pass over it, so its ``mean`` goes through M as a bias."""
    return blocks.unstack(xp, -xp.sum(blocks.stack(xp, mean)[..., None] * matrices, axis=-2))
