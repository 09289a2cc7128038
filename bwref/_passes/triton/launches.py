"""The kernels that make up a pass or a program, and their arguments."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton

from bwref._passes.fused import Operands, Pass
from bwref._passes.fused.programs import Program
from bwref._passes.triton import kernels
from bwref._passes.triton.generated import kernel_of, width_of

_ROWS = 64
_PROGRAMS = 512
"""A few for each multiprocessor of a large GPU. Fixed, so that sums are joined alike on all."""
_MAX_CHUNKS = 256


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    warps: int

    @property
    def options(self) -> dict[str, Any]:
        # More stages need more shared memory than some GPUs have.
        return {"num_warps": self.warps, "num_stages": 2, "enable_fp_fusion": True}


def of_program(program: Program, arrays: tuple[Any, ...]) -> Iterator[Launch]:
    kernel, constants = kernel_of(program)
    groups = program.groups
    yield Launch(kernel, groups.count, (*arrays, *constants), _warps(width_of(groups)))


def of_pass(
    operation: Pass, operands: Operands, results: tuple[Any, ...], *, tf32: bool
) -> Iterator[Launch]:
    shape, axis, features = operation.shape, operation.axis, operation.groups.features
    leading, plane = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    group_size = operation.groups.size
    groups = operation.groups if operation.name == "measure" else operation.blocks
    samples, size, count, width = leading * plane, groups.size, groups.count, width_of(groups)
    sums = operation.name in ("measure", "reduce")
    # A chunk's sums are written and read again, so it must be long beside them.
    most = min(_MAX_CHUNKS, samples // (16 * width)) if sums else samples
    tiles = triton.cdiv(samples, _ROWS * max(1, min(most, (1 if sums else 4) * _PROGRAMS // count)))
    chunks = triton.cdiv(samples, _ROWS * tiles)
    sizes = (samples, features, plane, size, count, tiles)
    constants, warps = (width, _ROWS, "tf32" if tf32 else "ieee"), _warps(width)
    if not sums:
        arguments = (*operands, *results, *sizes, group_size, *constants)
        yield Launch(kernels.affine, chunks * count, arguments, warps)
        return

    x: Any = operands.x
    parts = [x.new_empty(chunks * count * width**n, dtype=torch.float32) for n in range(3)]
    joining = (size, count, chunks, width, max(2, triton.next_power_of_2(chunks)))
    if operation.name == "reduce":
        arguments = (*operands[:5], *parts[1:], *sizes, *constants)
        yield Launch(kernels.reduce, chunks * count, arguments, warps)
        yield Launch(kernels.join_sums, count * size, (*parts[1:], *results, features, *joining), 8)
        return
    mask: Any = operands.mask
    first = None if mask is None else mask.view(torch.uint8).argmax()
    yield Launch(
        kernels.measure, chunks * count, (x, mask, first, *parts, *sizes, *constants), warps
    )
    arguments = (x, first, *parts, *results, features, plane, *joining)
    yield Launch(kernels.join_moments, count * size, arguments, 8)


def _warps(width: int) -> int:
    """Enough that the tiles fit in their registers."""
    return 8 if width > 32 else 4
