"""Loading the compiled passes for an instruction set, and giving them a job as they take it."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from bwref._passes.cpu import compiling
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


_CODES = (
    *("constant", "identity", "is_feature", "load", "store", "add", "subtract", "multiply"),
    *("divide", "less", "where", "sqrt", "transpose", "sum_across", "sum_down", "product"),
)
_STEP = struct.Struct("16if")


@lru_cache(512)
def assembled(program: Program) -> tuple[bytes, int]:
    """The program's steps as C structs, and the number of registers that they need.

    A register is scratch memory for one matrix. It is reused once its value has been read for the
    last time, which keeps the registers in the cache.
    """
    steps = program.steps
    last_use = {source: index for index, step in enumerate(steps) for source in step.inputs}
    operands: list[tuple[int, bool, bool]] = []
    free: list[int] = []
    code, count = b"", 0
    for index, step in enumerate(steps):
        if not free:
            free, count = [count], count + 1
        operands.append((free[-1] if step.name == "store" else free.pop(), step.tall, step.wide))
        sources = [operands[source] for source in step.inputs]
        sources += [(0, False, False)] * (3 - len(sources))
        array = int(step.value) if step.name in ("load", "store") else 0
        fields = [x for operand in (operands[-1], *sources) for x in operand]
        shared = not program.layouts[array]
        code += _STEP.pack(_CODES.index(step.name), *fields, array, step.row, shared, step.value)
        free += [operands[source][0] for source in set(step.inputs) if last_use[source] == index]
    return code, count
