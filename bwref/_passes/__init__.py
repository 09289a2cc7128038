"""The passes over the activations. This is the one place that chooses an implementation.

To add kernels, write a package beside ``cpu`` with a `Runner`, and import it in `choose` on first
use. For inputs that it leaves out, return the reason. ``tests/support/fused.py`` has its checks.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import array_api_compat

from bwref._arrays.checks import check_choice
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace, is_tensorflow_tensor
from bwref._passes.fused import ChainedStep, FusedPasses, Runner, SmallFunction, chain_step
from bwref._passes.portable import PortablePasses
from bwref._passes.protocol import Held, Passes, Unavailable

__all__ = [
    "SWITCH",
    "ChainedStep",
    "Choice",
    "Held",
    "Passes",
    "chain_step",
    "choose",
    "for_examples",
    "select",
]

SWITCH = "BWREF_KERNELS"
"""The environment variable that forces a choice."""

_CHOICES = (
    *("auto", "portable", "portable-cpu", "portable-accelerator"),
    *("cpu", "cpu-avx512", "cpu-avx2", "cpu-plain", "triton"),
)


class Choice(NamedTuple):
    """Which implementation runs, and why."""

    runner: Runner | None  # None for the portable passes
    accelerated: bool  # whether the portable passes are laid out for a GPU
    narrow: bool  # whether the products may stay in the batch's half precision
    reason: str

    @property
    def name(self) -> str:
        """The value of ``BWREF_KERNELS`` that would force this choice."""
        portable = "portable-accelerator" if self.accelerated else "portable-cpu"
        return self.runner.name if self.runner else portable

    def passes(self, xp: Namespace, x: Array, axis: int, groups: Groups, blocks: Groups) -> Passes:
        """The passes for batches like ``x``. `Passes` says what the groups and the blocks are."""
        if self.runner:
            return FusedPasses(self.runner, xp, x, axis, groups, blocks)
        layout = {"accelerated": self.accelerated, "narrow": self.narrow}
        return PortablePasses(xp, x, axis, groups, blocks, **layout)

    def small_function(
        self, xp: Namespace, groups: Groups, function: Callable[..., Any], *constants: Any
    ) -> Callable[..., Any]:
        """``partial(function, xp, *constants)`` on small matrices, as one kernel if it can be."""
        if self.runner and groups.size > 1:
            return SmallFunction(self.runner, xp, groups, function, *constants)
        return partial(function, xp, *constants)


def choose(
    xp: Namespace,
    x: Array,
    dtype: Any,
    width: int,
    *,
    axis: int = -1,
    needs_each_op: bool,
    narrow: bool = False,
) -> Choice:
    """The fastest implementation for arrays of ``dtype`` that lie where ``x`` does.

    Args:
        width: The side of the matrices that are multiplied.
        axis: The feature axis of ``x``, if the choice is for passes over it.
        needs_each_op: Whether the framework must see each operation, to differentiate or trace it.
        narrow: Whether the centred batch and the maps may be rounded to a half-precision ``dtype``.
    """
    switch = check_choice(SWITCH, os.environ.get(SWITCH) or "auto", _CHOICES)
    kind, _, variant = switch.partition("-")
    forced = kind != "auto"
    reason = f"{SWITCH} is {switch}" if forced else "they are the fastest that cover this input"
    if kind == "portable":
        return Choice(None, variant == "accelerator" if variant else xp.accelerated, narrow, reason)

    found: Runner | Unavailable | str
    if needs_each_op and array_api_compat.is_torch_array(x):
        # On JAX a kernel is a primitive, which the framework sees like any other operation.
        found = "PyTorch is exporting, tracing or transforming, or this is no plain tensor"
    elif needs_each_op and is_tensorflow_tensor(x) and not _in_plain_graph(xp, x):
        found = "TensorFlow is exporting or in forward mode, or infers under XLA or on a tape"
    elif kind == "triton":
        from bwref._passes import triton

        found = triton.runner(xp, x, axis, dtype, width, narrow=narrow)
    else:
        from bwref._passes import cpu

        found = cpu.runner(xp, x, dtype, width, variant, forced=forced)
    if forced and isinstance(found, Unavailable):
        raise RuntimeError(f"{reason}, but {found}")
    if isinstance(found, str):
        return Choice(None, xp.accelerated, narrow, str(found))
    return Choice(found, xp.accelerated, narrow, reason)


def _in_plain_graph(xp: Namespace, x: Array) -> bool:
    """There a kernel stands for a portable twin, which TensorFlow can differentiate and save."""
    return xp.compiling and xp.engine != "xla" and xp.recorded_by(x) == "autograd"


def select(
    xp: Namespace, x: Array, axis: int, groups: Groups, blocks: Groups, *operands: Array | None
) -> Passes:
    """The passes for one use outside a layer's step, on ``x`` and these other ``operands``."""
    needs_each_op = xp.recorded_by((x, *operands)) != "nothing"
    choice = choose(xp, x, x.dtype, blocks.size, axis=axis, needs_each_op=needs_each_op)
    return choice.passes(xp, x, axis, groups, blocks)


def for_examples(xp: Namespace, x: Array, groups: Groups) -> PortablePasses:
    """The passes over a batch (n, d, s), in which each example has statistics of its own."""
    return PortablePasses(xp, x, 1, groups, groups, per_example=True)
