"""The compiled passes on PyTorch's tensors, eagerly and as an operator for ``torch.compile``."""

import ctypes
import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch

from bwref._arrays.torch_private import LIBRARY_PATH
from bwref._passes.cpu import library
from bwref._passes.fused import Job, Kernel

MAX_BLOCK = 128
"""The widest matrices for which the kernels are faster than PyTorch's own products."""


@dataclass(frozen=True)
class Runner:
    name: str
    instruction_set: str
    takes_chains, is_differentiable = True, False

    def kernel(self, job: Job) -> Kernel:
        code, shapes = library.encoded(job), job.shapes
        if not torch.compiler.is_compiling():
            call = library.Call(self.instruction_set, code)
            return lambda *operands: _run(call, operands[0].shape, shapes, operands)

        def record(*operands: Any) -> tuple[Any, ...]:
            first = list(operands[0].shape)
            own = [first if any(n is None for n in shape) else shape for shape in shapes]
            # Flat, since Inductor would copy whatever has four axes into its own layout and back.
            tensors = [None if x is None else x.detach().reshape(-1) for x in operands]
            described = (self.instruction_set, code.hex(), first, list(map(math.prod, own)))
            results = torch.ops.bwref.chain(tensors, *described)
            return tuple(x.view(shape) for x, shape in zip(results, own, strict=True))

        return record


def _run(call: library.Call, first: Any, shapes: Any, operands: Any) -> tuple[Any, ...]:
    tensors = [None if x is None else x.contiguous() for x in operands]
    results = tuple([operands[0].new_empty(first if None in x else x) for x in shapes])
    addresses = [None if x is None else x.data_ptr() for x in (*tensors, *results)]
    call.run(first, addresses, torch.get_num_threads(), _openmp())
    return results


# `torch.compile` keeps its graphs on disk for later processes. So the operator's arguments describe
# the whole job, and refer to nothing in this process. `first` is the first operand's shape, and
# `lengths` are those of the results.
torch.library.define(
    "bwref::chain",
    "(Tensor?[] operands, str instruction_set, str code, SymInt[] first, SymInt[] lengths) "
    "-> Tensor[]",
)


@torch.library.impl("bwref::chain", "cpu")
def _operator(
    operands: Any, instruction_set: str, code: str, first: Any, lengths: Any
) -> tuple[Any, ...]:
    call = library.Call(instruction_set, _from_hex(code))
    return _run(call, first, [(length,) for length in lengths], operands)


@torch.library.register_fake("bwref::chain")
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
