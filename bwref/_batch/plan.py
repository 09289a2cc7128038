"""The paper's Algorithm 1 and its backward pass, planned once for each kind of batch.

A step is four passes over the activations, with work on the small matrices between them. Rows are
samples. With ``M = W G``, five products touch the activations::

    measure           S = xcᵀ xc / m
        solve             G from S, once it is shrunk, and M
    apply             y = xc Mᵀ + b

    reduce            dM = dyᵀ xc
        solve_backward    dW and dS from dM
    input_gradient    dx = (dy − mean dy) M + xc (dS + dSᵀ) / m

The passes are in `bwref._passes`, and the two steps between them in `bwref._batch.between`.
"""

import os
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.replicas import Replicas
from bwref._batch import between
from bwref._batch.between import Matrices
from bwref._batch.checks import check_mask, check_variables
from bwref._batch.recovery import blocks_of, combine
from bwref._batch.running import MovingAverage, State, Statistics
from bwref._batch.settings import Settings
from bwref._matrices.moments import SplitMoments, across_replicas
from bwref._matrices.solve import tolerates_half_precision
from bwref._passes import SWITCH, Held, choose

_MOST_PLANS = 512
_plans: dict[Any, "Plan"] = {}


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
    watcher = xp.watcher(arrays)
    watched = watcher == "tracer" or (watcher == "autograd" and not own_gradient)
    key = None
    if watcher != "tracer" and not xp.compiling:
        kinds = [None if each is None else (each.shape, each.dtype) for each in arrays]
        key = (xp, settings, watched, os.environ.get(SWITCH), *kinds)
        if plan := _plans.get(key):
            return plan

    check_mask(settings, x, mask)
    check_variables(settings.groups(x.shape), weight, bias, state)
    # A kernel trusts its operands' types, so a variable in any other than float32 decides.
    variables = [each for each in (weight, bias, *(state or ())) if each is not None]
    dtype = next((each.dtype for each in variables if each.dtype != xp.float32), x.dtype)
    plan = Plan(xp, settings, x, weight, dtype, watched=watched)
    if key:
        if len(_plans) >= _MOST_PLANS:  # as when every batch has another length
            _plans.clear()
        _plans[key] = plan
    return plan


class Saved(NamedTuple):
    """What the output and the backward pass are computed from. Only ``held`` is large."""

    held: Held
    moments: SplitMoments
    matrices: Matrices
    weight: Array | None
    bias: Array | None


class Plan:
    """Whitening and recovery for batches like ``x`` and weights like ``weight``.

    It never changes and keeps no array, so all layers of one kind share it. The arguments of its
    methods are those of `bwref._batch.step`. ``dtype`` and ``watched`` are for `choose`.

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
        dtype: Any,
        *,
        watched: bool,
    ) -> None:
        self._xp, self._settings = xp, settings
        self.groups = groups = settings.groups(x.shape)
        blocks = blocks_of(groups, weight)
        narrow = tolerates_half_precision(settings)
        choice = choose(
            xp, x, dtype, blocks.size, axis=settings.axis, watched=watched, narrow=narrow
        )
        self.passes = choice.passes(xp, x, settings.axis, groups, blocks)

        # The small matrices of a half-precision batch are in float32, and so can still be fused.
        wide = xp.float32 if dtype in xp.half_types else dtype
        for_small = choose(xp, x, wide, groups.size, watched=watched)
        small = partial(for_small.small_function, xp, groups)
        # With no momentum in them, these two need no new recording when it follows a schedule.
        without_momentum = replace(settings, momentum=0)
        self._solve = small(between.solve, without_momentum)
        self._solve_backward = small(between.solve_backward, without_momentum)
        self.average = MovingAverage(xp, settings, small)

        # PyTorch cannot see into a kernel, so its second derivatives need a plan without any.
        self._without_kernels = None
        self._holds_input = choice.runner is not None
        if not watched and (choice.runner or for_small.runner):
            self._without_kernels = Plan(xp, settings, x, weight, dtype, watched=True)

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
            return tuple([each for each in self.backward(dy, saved, replicas) if each is not None])

        primals = tuple([each for each in (x, weight, bias) if each is not None])
        y = self._xp.with_gradient(self.output, gradients, primals, saved)
        return self._xp.always_reached(y) if replicas else y, statistics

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
        mean, covariance, matrices = self._solve(moments, weight)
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
        if plain and xp.watcher((dy, saved.held, saved.weight)) != "nothing":
            return plain.backward(dy, self._prepared_again(plain, saved, replicas), replicas)

        (total, kept, d_combined), held = self.passes.reduce(dy, saved.held)
        arguments = (saved.moments.size, saved.matrices, saved.weight, kept, d_combined)
        if replicas:
            # They exchange their sums halfway, which no kernel can do.
            gradients = between.solve_backward(xp, self._settings, *arguments, replicas)
        else:
            gradients = self._solve_backward(*arguments)
        d_weight, d_covariance, offset = gradients
        dx = self.passes.input_gradient(held, saved.matrices.combined, d_covariance, offset)
        dx = xp.always_reached(dx) if replicas else dx
        return dx, d_weight, None if saved.bias is None else total

    def _prepared_again(self, plain: "Plan", saved: Saved, replicas: Replicas | None) -> Saved:
        """``saved`` by the ``plain`` plan, so that the framework knows how it came from x."""
        held, moments, _, weight, bias = saved
        if self._holds_input:
            return plain.prepare(held.x, weight, bias, held.mask, replicas)[0]
        return saved._replace(matrices=plain._solve(moments, weight)[-1])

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
