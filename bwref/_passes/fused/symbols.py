"""A namespace that records what Python code does to one group's small matrices.

So the mathematics stays in Python, and still runs as one kernel. The kernel handles each group of
g features by itself, so every array becomes a g × g matrix, a row, a column or a number. A boolean
is the number 1 or 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.groups import Groups


class Unrecordable(Exception):
    """The code needs an operation that no kernel has."""


class Instruction(NamedTuple):
    """An operation on earlier nodes. Its result has g rows if tall, and g columns if wide."""

    name: str
    inputs: tuple[int, ...]
    tall: bool
    wide: bool
    value: float = 0  # a constant, or the number of the array to load
    row: int = 0  # which row to load, of an array that has `Rows`


def _binary(name: str, *, swapped: bool = False) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return self.xp.elementwise(name, *((other, self) if swapped else (self, other)))

    return method


class Symbol:
    """A stand-in for an array, whose operators record themselves.

    ``axes`` has a letter for each axis: G runs over the groups, g over one group's features, F over
    all features, and 1 has length one. So a stack of matrices is "Ggg".
    """

    dtype = np.float32

    def __init__(self, xp: "Recorder", node: int, axes: str) -> None:
        self.xp, self.node, self.axes = xp, node, axes
        groups = xp.groups
        lengths = {"G": groups.count, "g": groups.size, "F": groups.features, "1": 1}
        self.shape, self.ndim = tuple(lengths[axis] for axis in axes), len(axes)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = __and__ = _binary("multiply")
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __bool__(self) -> bool:
        raise Unrecordable("the code branches on an array's values")

    def __getitem__(self, key: Any) -> "Symbol":
        whole = slice(None)
        if self.axes == "Gg" and key in ((..., None), (..., whole, None)):
            return self.xp.record("transpose", "Gg1", self)
        if self.axes == "Gg" and key == (..., None, whole):
            return Symbol(self.xp, self.node, "G1g")
        if self.axes == "F" and key == (..., slice(self.xp.groups.features)):
            return self
        raise Unrecordable(f"the index {key}")


@dataclass(frozen=True)
class Rows:
    """A stand-in for a few arrays that are stacked along a first axis."""

    rows: tuple[Symbol, ...]

    @property
    def axes(self) -> str:
        return "R" + self.rows[0].axes

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.rows[0].shape)

    def __getitem__(self, key: Any) -> "Rows":
        return Rows(tuple(row[key] for row in self.rows))

    def __mul__(self, other: "Rows | Symbol") -> "Rows":
        others = other.rows if isinstance(other, Rows) else [other] * len(self.rows)
        return Rows(tuple(a * b for a, b in zip(self.rows, others, strict=True)))


class Recorder:
    """As much of `Namespace` as needs nothing but sums and products. The rest is `Unrecordable`."""

    float32 = np.float32
    finfo = staticmethod(np.finfo)

    def __init__(self, groups: Groups, *, tf32: bool) -> None:
        self.groups, self.tf32 = groups, tf32
        self.nodes: dict[Instruction, int] = {}

    def __getattr__(self, name: str) -> Any:
        raise Unrecordable(f"the operation {name}")

    def record(
        self, name: str, axes: str, *inputs: Symbol, value: float = 0, row: int = 0
    ) -> Symbol:
        tall, wide = axes[-2:-1] == "g", axes[-1:] in ("g", "F")
        node = Instruction(name, tuple(x.node for x in inputs), tall, wide, value, row)
        return Symbol(self, self.nodes.setdefault(node, len(self.nodes)), axes)

    def load(self, number: int, shape: tuple[int, ...]) -> Symbol | Rows:
        groups = self.groups
        if shape[1:] == (groups.features,):
            return self.stack(
                [self.record("load", "F", value=number, row=i) for i in range(shape[0])]
            )
        kinds = {(): "", (groups.features,): "F", (groups.count, 1, 1): "G11", groups.shape: "Ggg"}
        if shape not in kinds:
            raise Unrecordable(f"an array of shape {shape}")
        return self.record("load", kinds[shape], value=number)

    def stack(self, rows: Sequence[Symbol]) -> Rows:
        return Rows(tuple(rows))

    def unstack(self, x: Symbol | Rows) -> tuple[Symbol, ...]:
        if not isinstance(x, Rows):
            raise Unrecordable("the operation unstack")
        return x.rows

    def elementwise(self, name: str, *operands: Any) -> Symbol:
        symbols = [self.array_like(x) for x in operands]
        rank = max(x.ndim for x in symbols)
        lengths = [
            set(x) - {"1"} for x in zip(*(x.axes.rjust(rank, "1") for x in symbols), strict=True)
        ]
        if any(len(each) > 1 for each in lengths):
            raise Unrecordable("a broadcast across groups")
        return self.record(name, "".join(min(each, default="1") for each in lengths), *symbols)

    def array_like(self, value: Any, like: Any = None) -> Symbol:
        return (
            value if isinstance(value, Symbol) else self.record("constant", "", value=float(value))
        )

    def identity(self, size: int, like: Any) -> Symbol:
        return self.record("identity", "gg")

    def where(self, condition: Any, a: Any, b: Any) -> Symbol:
        return self.elementwise("where", condition, a, b)

    def sqrt(self, x: Symbol) -> Symbol:
        return self.elementwise("sqrt", x)

    def isfinite(self, x: Symbol) -> Symbol:
        return x - x < 1

    def sum(self, x: Symbol | Rows, *, axis: Any = None, keepdims: bool = False) -> Any:
        if isinstance(x, Rows):
            return self.stack([self.sum(row, axis=axis, keepdims=keepdims) for row in x.rows])
        if (x.axes, axis, keepdims) == ("Gg1", (-2, -1), True):
            return self.record("sum_down", "G11", x)
        if (x.axes, axis, keepdims) == ("Gg1", -2, False):
            return self.record("sum_down", "G1", x)
        if x.axes != "Ggg" or (axis, keepdims) not in _SUMS:
            raise Unrecordable(f"a sum over axis {axis}")
        if axis == -2:
            return self.record("sum_down", "Gg", x)
        column = self.record("sum_across", "Gg1", x)
        if axis == -1:
            return column if keepdims else self.record("transpose", "Gg", column)
        return self.record("sum_down", "G11", column)

    def all(self, x: Symbol, **axes: Any) -> Symbol:
        holds: Symbol = self.sum(1 - x, **axes) < 0.5
        return holds

    def matrix_transpose(self, x: Symbol) -> Symbol:
        return self.record("transpose", x.axes[:-2] + x.axes[:-3:-1], x)

    def multi_dot(self, *matrices: Symbol) -> Symbol:
        if any(x.axes != "Ggg" for x in matrices):
            raise Unrecordable("a product of anything but the groups' matrices")
        return reduce(lambda a, b: self.record("product", "Ggg", a, b), matrices)

    # These three serve `Groups.stack` and `unstack`, which change nothing within one group.

    def broadcast_to(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        if x.axes == "G1" and tuple(shape) == self.groups.shape[:2]:
            return x * self.record("is_feature", "Gg")
        if x.axes or tuple(shape) != (self.groups.features,):
            raise Unrecordable(f"a broadcast to {shape}")
        return x * self.record("is_feature", "F")

    def pad_to(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        if x.axes != "F":
            raise Unrecordable(f"padding to {shape}")
        return x if x.shape == tuple(shape) else self.where(self.record("is_feature", "F"), x, 0)

    def reshape(self, x: Symbol, shape: Sequence[int]) -> Symbol:
        count, size, _ = self.groups.shape
        axes = {("F", (count, size)): "Gg", ("Gg", (count * size,)): "F"}.get(
            (x.axes, tuple(shape))
        )
        if axes is None:
            raise Unrecordable(f"a change of shape to {shape}")
        return Symbol(self, x.node, axes)

    def shape(self, x: Symbol) -> tuple[int, ...]:
        return x.shape

    def cast(self, x: Symbol, dtype: Any) -> Symbol:
        return x

    def for_multi_dot(self, matrices: Symbol) -> Symbol:
        return matrices

    def epsilon(self, x: Symbol) -> float:
        return float(np.finfo(np.float32).eps)

    def run_compiled(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)


_SUMS = ((-1, False), (-1, True), (-2, False), ((-2, -1), True))
