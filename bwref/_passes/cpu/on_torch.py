"""The compiled passes on PyTorch's tensors, eagerly and as an operator for ``torch.compile``."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch

from bwref._arrays.torch_private import LIBRARY_PATH
from bwref._passes.cpu import library
from bwref._passes.fused import Kernel, Pass
from bwref._passes.fused.programs import Program

MAX_BLOCK = 128
"""The widest matrices for which the kernels are faster than PyTorch's own products."""


@dataclass(frozen=True)
class Runner:
    name: str
    instruction_set: str

    def kernel(self, job: Pass | Program) -> Kernel:
        sizes, steps = library.described(job)
        if not torch.compiler.is_compiling():
            return partial(_run, library.Call(self.instruction_set, sizes, steps), job.shapes)
        described = (self.instruction_set, sizes, steps.hex(), list(map(math.prod, job.shapes)))

        def record(*operands: Any) -> tuple[Any, ...]:
            # Flat, since Inductor would copy whatever has four axes into its own layout and back.
            tensors = [None if x is None else x.detach().reshape(-1) for x in operands]
            results = torch.ops.bwref.kernel(tensors, *described)
            return tuple(x.view(shape) for x, shape in zip(results, job.shapes, strict=True))

        return record


def _run(call: library.Call, shapes: Sequence[Any], *operands: Any) -> tuple[Any, ...]:
    tensors = [None if x is None else x.contiguous() for x in operands]
    results = tuple(map(operands[0].new_empty, shapes))
    addresses = [None if x is None else x.data_ptr() for x in (*tensors, *results)]
    call.run(addresses, torch.get_num_threads(), _openmp())
    return results


# `torch.compile` keeps its graphs on disk for later processes. So the operator's arguments describe
# the whole job, and refer to nothing in this process. `lengths` are those of the results.
torch.library.define(
    "bwref::kernel",
    "(Tensor?[] operands, str instruction_set, SymInt[] sizes, str steps, SymInt[] lengths) "
    "-> Tensor[]",
)


@torch.library.impl("bwref::kernel", "cpu")
def _operator(
    operands: Any, instruction_set: str, sizes: Any, steps: str, lengths: Any
) -> tuple[Any, ...]:
    call = library.Call(instruction_set, sizes, _from_hex(steps))
    return _run(call, lengths, *operands)


@torch.library.register_fake("bwref::kernel")
def _empty_results(operands: Any, *described: Any) -> list[Any]:
    return [operands[0].new_empty(length) for length in described[-1]]


_from_hex = lru_cache(512)(bytes.fromhex)


def obstacle(x: Any, instruction_set: str) -> str | None:
    return None if x.is_cpu else "the tensor is not on the CPU"


@cache
def _openmp() -> Any:
    """The entry to PyTorch's OpenMP thread pool, or None if it has another kind.

    The kernels share that pool, since its idle threads spin and would slow down threads of ours.
    """
    return getattr(ctypes.CDLL(LIBRARY_PATH), "GOMP_parallel", None)
