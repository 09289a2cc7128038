"""Loading the compiled passes for an instruction set, and calling them."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from bwref._passes.cpu import compiling
from bwref._passes.cpu.assembly import assembled
from bwref._passes.fused import Pass
from bwref._passes.fused.programs import Program
from bwref._passes.protocol import Unavailable


@cache
def instruction_sets() -> tuple[str, ...] | Unavailable:
    """Those that are built and that this processor has, the best first."""
    if not compiling.path_of("plain").exists():
        if compiling.FAILURE.exists():
            cause = compiling.FAILURE.read_text("utf-8").strip()[:300]
            return Unavailable(f"compiling the fused passes failed at installation: {cause}")
        return Unavailable("the fused passes are not built: install the package again")
    try:
        lanes = load("plain").bw_lanes()
    except OSError as error:
        return Unavailable(f"the fused passes do not load: {error}")
    fitting = (name for name, own in compiling.LANES.items() if own <= lanes)
    return tuple(name for name in fitting if compiling.path_of(name).exists())


@cache
def load(name: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(compiling.path_of(name)))
    pointer, index = ctypes.c_void_p, ctypes.c_int64
    library.bw_run.argtypes = (pointer, pointer, pointer, index, pointer)
    return library


def described(job: Pass | Program) -> tuple[tuple[int, ...], bytes]:
    """A job as the library takes it: its sizes, and its steps, of which a pass has none."""
    if isinstance(job, Pass):
        return job.sizes, b""
    steps, registers = assembled(job)
    return (len(job.steps), registers, job.groups.features, job.groups.size), steps


class Call:
    """A `described` job, ready to run on the library of one instruction set."""

    def __init__(self, instruction_set: str, sizes: Sequence[int], steps: bytes) -> None:
        self._entry, self._steps = load(instruction_set).bw_run, steps or None
        self._sizes = (ctypes.c_int64 * len(sizes))(*sizes)

    def run(self, addresses: Sequence[int | None], threads: int, openmp: Any) -> None:
        """The addresses are of the operands and then the results, all contiguous and aligned."""
        arrays = (ctypes.c_void_p * len(addresses))(*addresses)
        if self._entry(self._steps, self._sizes, arrays, threads, openmp):
            raise MemoryError("Whitening ran out of memory")
