"""The Triton kernels on PyTorch's tensors."""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from bwref._passes.fused import Kernel, Operands, Pass
from bwref._passes.fused.programs import Program
from bwref._passes.triton import launches


@dataclass(frozen=True)
class Runner:
    tf32: bool
    name = "triton"
    takes_chains = is_differentiable = False

    def kernel(self, job: Pass | Program) -> Kernel:
        def run(*operands: Any) -> tuple[Any, ...]:
            tensors: list[Any] = [None if x is None else x.contiguous() for x in operands]
            like = tensors[0]
            maps = isinstance(job, Pass) and job.name in ("apply", "input_gradient")
            dtype = like.dtype if maps else torch.float32
            results = tuple(like.new_empty(shape, dtype=dtype) for shape in job.shapes)
            if isinstance(job, Program):
                needed = launches.of_program(job, (*tensors, *results))
            else:
                needed = launches.of_pass(job, Operands(*tensors), results, tf32=self.tf32)
            with torch.cuda.device_of(like):
                for each in needed:
                    launch(each)
            return results

        return run


def launch(each: launches.Launch) -> None:
    each.kernel[(each.programs,)](*each.arguments, **each.options)


def obstacle(x: Any) -> str | None:
    if torch.compiler.is_compiling():
        return "torch.compile writes Triton kernels of its own"
    if torch.version.hip:
        return "the Triton kernels need tf32x3 products, which ROCm lacks"
    if not (x.is_cuda or (x.is_cpu and triton.knobs.runtime.interpret)):
        return "the tensor is not on a GPU"
    if x.is_cuda and torch.cuda.get_device_capability(x.device) < (8, 0):
        return "the Triton kernels need a GPU of compute capability 8.0 or later"
    return None
