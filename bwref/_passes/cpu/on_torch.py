"""The compiled passes on PyTorch's tensors."""

import ctypes
from dataclasses import dataclass
from functools import cache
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
    runs_programs = True

    def kernel(self, job: Pass | Program) -> Kernel:
        call, shapes, openmp = library.Call(self.instruction_set, job), job.shapes, _openmp()

        def run(*operands: Any) -> tuple[Any, ...]:
            tensors = [None if x is None else x.contiguous() for x in operands]
            results = tuple(map(operands[0].new_empty, shapes))
            addresses = [None if x is None else x.data_ptr() for x in (*tensors, *results)]
            call.run(addresses, torch.get_num_threads(), openmp)
            return results

        return run


def obstacle(x: Any, instruction_set: str) -> str | None:
    return None if x.is_cpu else "the tensor is not on the CPU"


@cache
def _openmp() -> Any:
    """The entry to PyTorch's OpenMP thread pool, or None if it has another kind.

    The kernels share that pool, since its idle threads spin and would slow down threads of ours.
    """
    return getattr(ctypes.CDLL(LIBRARY_PATH), "GOMP_parallel", None)
