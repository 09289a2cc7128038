"""A recorded program as a Triton kernel, in which each group has a program of its own."""

import hashlib
import linecache
from functools import cache, lru_cache
from typing import Any

import triton
import triton.language as tl

from bwref._arrays.groups import Groups
from bwref._passes.fused.programs import Program
from bwref._passes.fused.symbols import Instruction

_START = """\
def small_matrices({arguments}):
    group = tl.program_id(0)
    down, across = tl.arange(0, {width})[:, None], tl.arange(0, {width})[None, :]
    one = tl.full((1, 1), 1, tl.float32)
    inside = (down < {size}) & (across < {size})
    is_feature = (across < {size}) & (group * {size} + across < {features})
"""
# Every value has two axes. What lies beyond the group's size is kept out of sums and products.
_EXPRESSIONS = {
    "identity": "(down == across).to(tl.float32)",
    "is_feature": "is_feature.to(tl.float32)",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "tl.div_rn({0}, {1})",
    "less": "({0} < {1}).to(tl.float32)",
    "where": "tl.where({0} > 0, {1}, {2})",
    "sqrt": "tl.sqrt_rn({0})",
    "transpose": "tl.trans({0})",
    "sum_across": "tl.sum(tl.where(across < {size}, {0}, 0), 1, keep_dims=True)",
    "sum_down": "tl.sum(tl.where(down < {size}, {0}, 0), 0, keep_dims=True)",
    # Three products on tensor cores keep nearly all of float32. One without them spills registers.
    "product": (
        "tl.dot(tl.where(inside, {0}, 0), tl.where(inside, {1}, 0), input_precision='tf32x3')"
    ),
}
# For each layout, where a group's values are, and which of them exist.
_PLACES = {
    "": ("tl.zeros((1, 1), tl.int32)", "one > 0"),
    "G11": ("group + tl.zeros((1, 1), tl.int32)", "one > 0"),
    "F": ("group * {size} + across", "is_feature"),
    "RF": ("{row} * {features} + group * {size} + across", "is_feature"),
    "Ggg": ("(group * {size} + down) * {size} + across", "inside"),
}


def width_of(groups: Groups) -> int:
    """The side of a group's tiles. Triton's products need a power of two, and at least 16."""
    return int(max(16, triton.next_power_of_2(groups.size)))


@lru_cache(512)
def kernel_of(program: Program) -> tuple[Any, tuple[float, ...]]:
    """A kernel of the program's arrays and then of these constants, which may so change freely."""
    groups = program.groups
    constants = {
        f"c{i}": step.value for i, step in enumerate(program.steps) if step.name == "constant"
    }
    arguments = ", ".join([*(f"array{i}" for i in range(len(program.layouts))), *constants])
    sizes = {"size": groups.size, "width": width_of(groups), "features": groups.features}
    values: list[str] = []
    lines = []
    for i, step in enumerate(program.steps):
        code = _code(program, i, step).format(
            *(values[x] for x in step.inputs), **sizes, row=step.row
        )
        # An input is read anew for each use. Kept, they would outgrow the shared memory.
        values.append(code if step.name == "load" else f"v{i}")
        if step.name != "load":
            lines.append(f"    {code}\n" if step.name == "store" else f"    v{i} = {code}\n")
    return _compiled(_START.format(arguments=arguments, **sizes) + "".join(lines)), tuple(
        constants.values()
    )


def _code(program: Program, index: int, step: Instruction) -> str:
    if step.name == "constant":
        return f"one * c{index}"
    if step.name not in ("load", "store"):
        return _EXPRESSIONS[step.name]
    array = int(step.value)
    offsets, exists = _PLACES[program.layouts[array]]
    if step.name == "load":
        return f"tl.load(array{array} + {offsets}, {exists}, 0, volatile=True)"
    return f"tl.store(array{array} + {offsets}, {{0}}, {exists})"


@cache
def _compiled(source: str) -> Any:
    # Triton reads a function's source, so it must be found under the function's file name.
    name = f"<small matrices {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    names: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), names)
    return triton.jit(names["small_matrices"])
