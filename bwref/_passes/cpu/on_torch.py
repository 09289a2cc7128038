"""The compiled passes on PyTorch's tensors, eagerly and as an operator for ``torch.compile``."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import accumulate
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
        lengths = [length for shape in job.shapes for length in shape]
        ranks = [len(shape) for shape in job.shapes]
        described = (self.instruction_set, sizes, steps.hex(), lengths, ranks)

        def record(*operands: Any) -> tuple[Any, ...]:
            tensors = [None if x is None else x.detach() for x in operands]
            return tuple(torch.ops.bwref.kernel(tensors, *described))

        return record


def _run(call: library.Call, shapes: Sequence[Any], *operands: Any) -> tuple[Any, ...]:
    tensors = [None if x is None else x.contiguous() for x in operands]
    results = tuple(map(operands[0].new_empty, shapes))
    addresses = [None if x is None else x.data_ptr() for x in (*tensors, *results)]
    call.run(addresses, torch.get_num_threads(), _openmp())
    return results


# `torch.compile` keeps its graphs on disk for later processes. So the operator's arguments describe
# the whole job, and refer to nothing in this process. The results' shapes are `lengths`, cut by
# `ranks`.
torch.library.define(
    "bwref::kernel",
    "(Tensor?[] operands, str instruction_set, SymInt[] sizes, str steps, SymInt[] lengths, "
    "int[] ranks) -> Tensor[]",
)


@torch.library.impl("bwref::kernel", "cpu")
def _operator(
    operands: Any, instruction_set: str, sizes: Any, steps: str, lengths: Any, ranks: Any
) -> tuple[Any, ...]:
    call = library.Call(instruction_set, sizes, _from_hex(steps))
    return _run(call, _shapes(lengths, ranks), *operands)


@torch.library.register_fake("bwref::kernel")
def _empty_results(operands: Any, *described: Any) -> list[Any]:
    return [operands[0].new_empty(shape) for shape in _shapes(*described[-2:])]


def _shapes(lengths: Sequence[int], ranks: Sequence[int]) -> list[Sequence[int]]:
    return [lengths[end - rank : end] for rank, end in zip(ranks, accumulate(ranks), strict=True)]


_from_hex = lru_cache(512)(bytes.fromhex)


def obstacle(x: Any, instruction_set: str) -> str | None:
    return None if x.is_cpu else "the tensor is not on the CPU"


@cache
def _openmp() -> Any:
    """The entry to PyTorch's OpenMP thread pool, or None if it has another kind.

    The kernels share that pool, since its idle threads spin and would slow down threads of ours.
    """
    return getattr(ctypes.CDLL(LIBRARY_PATH), "GOMP_parallel", None)
