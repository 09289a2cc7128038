"""The compiled passes on NumPy's arrays."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from bwref._passes.cpu import library
from bwref._passes.fused import Job, Kernel

MAX_BLOCK = 96
"""The widest matrices for which the kernels are faster than NumPy's own products."""


@dataclass(frozen=True)
class Runner:
    name: str
    instruction_set: str
    takes_chains, is_differentiable = True, False

    def kernel(self, job: Job) -> Kernel:
        call, shapes = library.Call(self.instruction_set, library.encoded(job)), job.shapes

        def run(*operands: Any) -> tuple[Any, ...]:
            arrays = [None if x is None else np.require(x, None, ("C", "A")) for x in operands]
            first = operands[0].shape
            results = tuple(np.empty(first if None in x else x, np.float32) for x in shapes)
            addresses = [None if x is None else x.ctypes.data for x in (*arrays, *results)]
            call.run(first, addresses, _threads(), None)
            return results

        return run


def obstacle(x: Any, instruction_set: str) -> None:
    """The kernels take every array of NumPy's."""


def _threads() -> int:
    """NumPy has no setting for threads but that of its BLAS. Apple's always uses all cores."""
    return min((blas.num_threads for blas in _blas()), default=os.cpu_count() or 1)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers
