"""Loading the compiled passes for an instruction set, and giving them a job as they take it."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from bwref._passes.cpu import compiling
from bwref._passes.fused import PASSES, Chain, Job, Operands, Pass, Program
from bwref._passes.fused.chains import Packed, Value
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
    library.bw_run.argtypes = (pointer, pointer, index, pointer, index, pointer)
    return library


class Call:
    """A job's `encoded` form, ready to run on the library of one instruction set."""

    def __init__(self, instruction_set: str, code: bytes) -> None:
        self._entry, self._code = load(instruction_set).bw_run, code

    def run(
        self, shape: Sequence[int], addresses: Sequence[int | None], threads: int, openmp: Any
    ) -> None:
        """``shape`` is the first operand's. The addresses are of the operands and then the results,
        all contiguous and aligned.
        """
        lengths = (ctypes.c_int64 * len(shape))(*shape)
        arrays = (ctypes.c_void_p * len(addresses))(*addresses)
        if self._entry(self._code, lengths, len(shape), arrays, threads, openmp):
            raise MemoryError("Whitening ran out of memory")


def with_absent(given: Sequence[Any], present: Sequence[bool], absent: Any = None) -> list[Any]:
    """All of a job's operands, for a framework that passes on only those that are ``present``."""
    remaining = iter(given)
    return [next(remaining) if has else absent for has in present]


def batch_shape(job: Job) -> tuple[Any, ...] | None:
    """That of the first operand, if it is a batch."""
    first = Chain.of(job).links[0].job
    return first.shape if isinstance(first, Pass) else None


def batch_operands(job: Job, present: Sequence[bool]) -> list[int]:
    """The numbers of the operands that are the batch or its gradient."""
    if isinstance(job, Pass):
        return [i for i in map(Operands._fields.index, ("x", "dy")) if present[i]]
    return [i for i, value in enumerate(Chain.of(job).inputs) if None in value.shape]


def encoded(job: Job) -> bytes:
    """The job as the code that ``chain.h`` runs. That does not depend on the batch's lengths."""
    chain, code = Chain.of(job), []
    places = _places((*chain.inputs, *chain.results))
    for link, operands, results in chain.links:
        steps, registers = _assembled(link) if isinstance(link, Program) else (b"", 0)
        if isinstance(link, Pass):
            kind, block = PASSES.index(link.name), link.blocks.size
        else:
            kind, block = len(PASSES) + (not isinstance(link, Program)), 0
        values = (*operands, *results)
        words = [kind, link.groups.size, block, len(values), len(steps) // _STEP.size, registers]
        words += [word for x in values for word in (places[x.number] if x else (-1, 0))]
        code += [struct.pack(f"{len(words)}i", *words), steps]
    first = chain.links[0].job
    axis = first.axis if isinstance(first, Pass) else -1
    return b"".join([struct.pack("3i", len(chain.links), first.groups.features, axis), *code])


def _places(arrays: Sequence[Value | Packed]) -> dict[int, tuple[int, int]]:
    """For each value's number, the array that holds it and its offset there."""
    places = {}
    for index, array in enumerate(arrays):
        offset = 0
        for value in array.values if isinstance(array, Packed) else [array]:
            places[value.number] = (index, offset)
            offset += value.entries if isinstance(array, Packed) else 0
    return places


_CODES = (
    *("constant", "identity", "is_feature", "load", "store", "add", "subtract", "multiply"),
    *("divide", "less", "where", "sqrt", "transpose", "sum_across", "sum_down", "product"),
)
_STEP = struct.Struct("16if")


@lru_cache(512)
def _assembled(program: Program) -> tuple[bytes, int]:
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
