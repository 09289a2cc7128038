"""Functions of the small matrices, recorded once and then run as one kernel each.

A step does some hundred operations on matrices of a few thousand entries. One by one, their
overhead would cost more than their arithmetic.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, namespace_of
from bwref._arrays.nests import Structure, flatten, unflatten
from bwref._passes.fused.symbols import Instruction, Recorder, Rows, Unrecordable


@dataclass(frozen=True, eq=False)
class Program:
    """A recorded function, as the steps to run for each group.

    Its arrays are numbered: first the inputs, then the results.
    """

    groups: Groups
    steps: tuple[Instruction, ...]  # A step named "store" writes its input to the array `value`.
    layouts: tuple[str, ...]  # each array's `Symbol.axes`
    shapes: tuple[tuple[int, ...], ...]  # of the results
    structure: Structure  # of the nest that holds the results
    written: Callable[..., Any]  # the function itself, given a namespace and the inputs

    def portably(self, *inputs: Array) -> tuple[Array, ...]:
        """Compute the results with array operations, for the cases that no kernel can take."""
        return tuple(flatten(self.written(namespace_of(inputs[0]), inputs))[0])


@lru_cache(512)
def record(
    function: Callable[..., Any],
    constants: tuple[Any, ...],
    structure: Structure,
    shapes: tuple[tuple[int, ...], ...],
    groups: Groups,
    tf32: bool,
) -> Program | None:
    """Record ``function(xp, *constants, *arguments)``. None if no kernel can run it.

    The arguments are a nest of this ``structure``, whose arrays have these ``shapes``.
    """

    def written(xp: Any, inputs: Any) -> Any:
        return function(xp, *constants, *unflatten(structure, inputs))

    xp = Recorder(groups, tf32=tf32)
    try:
        inputs = [xp.load(number, shape) for number, shape in enumerate(shapes)]
        outputs, results = flatten(written(xp, inputs))
    except Unrecordable:
        return None
    stores: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for array, output in enumerate(outputs, len(inputs)):
        for row, symbol in enumerate(output.rows if isinstance(output, Rows) else [output]):
            stores[symbol.node].append((array, row))
    steps = _in_order(list(xp.nodes), stores)
    layouts = tuple(x.axes for x in (*inputs, *outputs))
    return Program(groups, steps, layouts, tuple(x.shape for x in outputs), results, written)


def _in_order(
    nodes: list[Instruction], stores: Mapping[int, list[tuple[int, int]]]
) -> tuple[Instruction, ...]:
    """The steps that the outputs depend on, in an order that keeps few values alive at once.

    ``stores`` has, for each node that is an output, the arrays and rows that it goes to.
    Each input is loaded just before its first use, and each result is stored as soon as it exists.
    """
    needed = set(stores)
    for index in reversed(range(len(nodes))):
        needed.update(nodes[index].inputs if index in needed else ())
    steps: list[Instruction] = []
    places: dict[int, int] = {}

    def place(index: int) -> int:
        if index not in places:
            node = nodes[index]._replace(inputs=tuple(map(place, nodes[index].inputs)))
            places[index] = len(steps)
            steps.append(node)
            for array, row in stores.get(index, ()):
                steps.append(
                    Instruction("store", (places[index],), node.tall, node.wide, array, row)
                )
        return places[index]

    for index in sorted(needed):
        if nodes[index].inputs or index in stores:
            place(index)
    return tuple(steps)
