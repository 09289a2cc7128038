"""The compiled passes on NumPy's arrays."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from bwref._passes.cpu import library
from bwref._passes.fused import Kernel, Pass
from bwref._passes.fused.programs import Program

MAX_BLOCK = 96
"""The widest matrices for which the kernels are faster than NumPy's own products."""


@dataclass(frozen=True)
class Runner:
    name: str
    instruction_set: str

    def kernel(self, job: Pass | Program) -> Kernel:
        call, shapes = library.Call(self.instruction_set, *library.described(job)), job.shapes

        def run(*operands: Any) -> tuple[Any, ...]:
            arrays = [None if x is None else np.require(x, None, ("C", "A")) for x in operands]
            results = tuple(np.empty(shape, np.float32) for shape in shapes)
            addresses = [None if x is None else x.ctypes.data for x in (*arrays, *results)]
            call.run(addresses, _threads(), None)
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
