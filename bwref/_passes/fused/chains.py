"""A whole training step, recorded as two chains of kernels: one forward and one backward.

Outside a compiler, each call of a kernel costs about as much as a small layer's arithmetic. So the
step's own Python code is run once on stand-ins, and what it called is then run in one call.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, namespace_of
from bwref._arrays.nests import Structure, flatten, unflatten
from bwref._passes.fused.passes import FusedPasses, Kernel, Operands, Pass, Runner, Shape
from bwref._passes.fused.programs import Program, record
from bwref._passes.fused.symbols import Unrecordable

_MOST_ENTRIES = 2**31
"""A place in a packed array is a 32-bit integer."""


@dataclass(frozen=True)
class Value:
    """A stand-in for an array. In the shape of a batch, only the features have a length."""

    number: int
    shape: Shape
    is_constant: bool = False  # to automatic differentiation

    @property
    def entries(self) -> int:
        return math.prod(length or 0 for length in self.shape)


@dataclass(frozen=True)
class Packed:
    """Values that lie one after the other in one flat array, since each array has its overhead."""

    values: tuple[Value, ...]

    @property
    def shape(self) -> tuple[int]:
        return (sum(value.entries for value in self.values),)


@dataclass(frozen=True)
class Total:
    """The sum of all entries of the groups' matrices, which no program of one group can take."""

    groups: Groups
    shapes = ((),)

    def portably(self, matrices: Array) -> tuple[Array]:
        return (namespace_of(matrices).sum(matrices),)


class Link(NamedTuple):
    job: Pass | Program | Total
    operands: tuple[Value | None, ...]
    results: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Chain:
    """Links that run in order. If any is a pass, the first input is the batch."""

    links: tuple[Link, ...]
    inputs: tuple[Value | Packed, ...]
    results: tuple[Value | Packed, ...]

    @classmethod
    def of(cls, job: "Pass | Program | Chain") -> "Chain":
        """Any job as a chain. Nothing reads the shapes of a lone job's inputs, so they are ()."""
        if isinstance(job, Chain):
            return job
        count = len(Operands._fields if isinstance(job, Pass) else job.layouts[: -len(job.shapes)])
        inputs = tuple(Value(number, ()) for number in range(count))
        results = tuple(Value(number, shape) for number, shape in enumerate(job.shapes, count))
        return cls((Link(job, inputs, results),), inputs, results)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of the results."""
        return tuple(result.shape for result in self.results)

    def portably(self, *inputs: Array) -> tuple[Array, ...]:
        """Run each link with array operations, for the cases that no kernel can take."""
        xp, known = namespace_of(inputs[0]), {}
        for given, array in zip(self.inputs, inputs, strict=True):
            if isinstance(given, Value):
                known[given.number] = array
                continue
            parts = xp.split(array[None, :], [value.entries for value in given.values])
            for value, part in zip(given.values, parts, strict=True):
                known[value.number] = xp.reshape(part[0, :], value.shape)

        def read(value: Value | Packed | None) -> Any:
            if isinstance(value, Packed):
                return xp.concat([xp.reshape(read(each), (-1,)) for each in value.values], axis=0)
            if value is None:
                return None
            return (
                xp.stop_gradient(known[value.number]) if value.is_constant else known[value.number]
            )

        for job, operands, results in self.links:
            arrays = job.portably(*map(read, operands))
            known.update(zip((value.number for value in results), arrays, strict=True))
        return tuple(map(read, self.results))


class Linker:
    """Notes the kernels that a step calls. To the step it is the namespace and the `Choice`."""

    engine, float32, tf32, name = "eager", np.float32, False, "chain"
    takes_chains = is_differentiable = False
    runner = None

    def __init__(self, groups: Groups) -> None:
        self._groups, self._count = groups, 0
        self._links: list[Link] = []

    def __getattr__(self, name: str) -> Any:
        raise Unrecordable(f"the operation {name}")

    def value(self, shape: Shape) -> Value:
        self._count += 1
        return Value(self._count, shape)

    def kernel(self, job: Any) -> Kernel:
        def link(*operands: Value | None) -> tuple[Value, ...]:
            self._links.append(Link(job, operands, tuple(map(self.value, job.shapes))))
            return self._links[-1].results

        return link

    def passes(self, xp: Any, *arguments: Any) -> FusedPasses:
        return FusedPasses(self, xp, *arguments)

    def small_function(
        self, xp: Any, groups: Groups, function: Callable[..., Any], *constants: Any
    ) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            values, structure = flatten(arguments)
            shapes = tuple(value.shape for value in values)
            if not (program := record(function, constants, structure, shapes, groups, False)):
                raise Unrecordable(function.__name__)
            return unflatten(program.structure, self.kernel(program)(*values))

        return run

    def contiguous(self, x: Value) -> Value:
        return x

    def stop_gradient(self, x: Value) -> Value:
        return replace(x, is_constant=True)

    def sum(self, matrices: Value) -> Any:
        return self.kernel(Total(self._groups))(matrices)[0]

    def finish(self, inputs: Sequence[Value | Packed], outputs: Sequence[Value]) -> Chain:
        """The links so far. All that they make beside ``outputs`` is packed into a last result."""
        links, self._links = tuple(self._links), []
        others = [value for link in links for value in link.results if value not in outputs]
        # With the large ones first, the matrices start on cache lines.
        packed = Packed(tuple(sorted(others, key=lambda value: -value.entries)))
        if packed.shape[0] >= _MOST_ENTRIES:
            raise Unrecordable("so many matrices")
        return Chain(links, tuple(inputs), (*outputs, packed))


@lru_cache(512)
def _record_step(
    step: Callable[..., Any],
    constant: Any,
    groups: Groups,
    structure: Structure,
    shapes: tuple[Shape, ...],
    num_primals: int,
) -> tuple[Chain, Chain, Structure] | None:
    linker = Linker(groups)
    inputs = list(map(linker.value, shapes))
    try:
        nest, backward = step(linker, constant, *unflatten(structure, inputs))
        outputs, results = flatten(nest)
        forward, dy = linker.finish(inputs, outputs), linker.value(shapes[0])
        saved = [*inputs[:num_primals], forward.results[-1]]
        return forward, linker.finish([*saved, dy], flatten(backward(dy))[0]), results
    except Unrecordable:
        return None


class ChainedStep(NamedTuple):
    """A step as two kernels.

    Attributes:
        forward: From the arrays of the primals and the state to those of the outputs, and then one
            that holds all that the backward pass needs beside the primals.
        backward: From the primals, that array and dy to the primals' gradients, and then scratch.
        structure: That of the outputs' nest.
    """

    forward: Kernel
    backward: Kernel
    structure: Structure


def chain_step(
    runner: Runner,
    groups: Groups,
    axis: int,
    step: Callable[..., Any],
    constant: Any,
    primals: tuple[Array | None, ...],
    state: Any,
) -> ChainedStep | None:
    """``step(linker, constant, *primals, state) -> (outputs, dy -> gradients)``, if it can be.

    The first primal is the batch, and ``constant`` is hashable.
    """
    (x, *others), structure = flatten((*primals, state))
    shapes = [Pass.any_batch(x.shape, axis), *(tuple(map(int, each.shape)) for each in others)]
    count = len(flatten(primals)[0])
    chains = _record_step(step, constant, groups, structure, tuple(shapes), count)
    return chains and ChainedStep(runner.kernel(chains[0]), runner.kernel(chains[1]), chains[2])
