"""A recorded program in the form that ``native/small.h`` runs."""

import struct
from functools import lru_cache

from bwref._passes.fused.programs import Program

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
