"""What the fused implementations share, whether their kernels are C++ or Triton.

A kernel runs one *job*: a `Pass` over the batch, a `Program` on the small matrices, or a `Chain` of
those. A `Runner` makes the kernels for one array library.
"""

from bwref._passes.fused.chains import Chain, ChainedStep, chain_step
from bwref._passes.fused.passes import (
    PASSES,
    FusedPasses,
    Kernel,
    Operands,
    Pass,
    Runner,
    SmallFunction,
)
from bwref._passes.fused.programs import Program

__all__ = [
    "PASSES",
    "Chain",
    "ChainedStep",
    "FusedPasses",
    "Job",
    "Kernel",
    "Operands",
    "Pass",
    "Program",
    "Runner",
    "SmallFunction",
    "chain_step",
]

Job = Pass | Program | Chain
