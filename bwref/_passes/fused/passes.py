"""The passes and the functions of the small matrices, each as one call of a kernel.

The passes keep no centred copy of the batch. Between them they hold x itself and its mean, and
each kernel subtracts the mean as it reads x.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._arrays.nests import flatten, unflatten
from bwref._matrices.moments import SplitMoments
from bwref._passes.fused.programs import record
from bwref._passes.portable import PortablePasses
from bwref._passes.protocol import Sums

PASSES = ("measure", "apply", "reduce", "input_gradient")

Shape = tuple[Any, ...]
"""That of a batch may have None for every length but the features', to stand for any batch."""

Kernel = Callable[..., tuple[Any, ...]]
"""A compiled job. It takes the operands, some of which may be None, to the results."""


class Operands(NamedTuple):
    """All that a pass may read. The first five are also what is held between passes.

    The batch's mean is ``pivot + offset``, as in `SplitMoments`.
    """

    x: Array
    mask: Array | None = None  # of every sample
    pivot: Array | None = None
    offset: Array | None = None
    dy: Array | None = None
    matrices: Array | None = None
    d_covariance: Array | None = None
    bias: Array | None = None


@dataclass(frozen=True)
class Pass:
    """One of the `PASSES`, over batches of one shape."""

    name: str
    shape: Shape
    axis: int
    groups: Groups
    blocks: Groups

    @staticmethod
    def any_batch(shape: Shape, axis: int) -> Shape:
        """The shape that stands for every batch of this rank and these features."""
        return tuple(int(n) if i == axis % len(shape) else None for i, n in enumerate(shape))

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of the results."""
        vector = (self.groups.features,)
        if self.name == "measure":
            return ((), vector, vector, self.groups.shape)
        return (vector, self.blocks.shape) if self.name == "reduce" else (self.shape,)

    def portably(self, *operands: Any) -> tuple[Array, ...]:
        """Compute the pass with array operations, for the cases that no kernel can take."""
        x, mask, pivot, offset, dy, matrices, d_covariance, bias = operands
        xp = namespace_of(x)
        passes = PortablePasses(
            xp, x, self.axis, self.groups, self.blocks, accelerated=xp.accelerated
        )
        if self.name == "measure":
            return tuple(passes.measure(x, mask)[0])
        held = passes.hold(x, pivot, mask)
        held = held if offset is None else passes.recenter(held, offset)
        if self.name == "apply":
            return (passes.apply(held, matrices, bias),)
        sums, held = passes.reduce(dy, held)
        if self.name == "reduce":
            return sums.kept, sums.outer
        return (passes.input_gradient(held, matrices, d_covariance, bias),)


class Runner(Protocol):
    """One implementation of the operations, for one array library."""

    @property
    def name(self) -> str:
        """The value of ``BWREF_KERNELS`` that chooses it."""

    @property
    def takes_chains(self) -> bool:
        """Whether a job may be a `Chain`. Inside a compiled program, that would save nothing."""

    @property
    def is_differentiable(self) -> bool:
        """Whether the framework can differentiate a kernel, by the job's portable form."""

    def kernel(self, job: Any) -> Kernel:
        """Prepare a job to run. The kernel does not check its operands."""


class FusedPasses:
    """`Passes` that keep no copy of the batch."""

    def __init__(
        self, runner: Runner, xp: Namespace, x: Array, axis: int, groups: Groups, blocks: Groups
    ) -> None:
        self._xp, self._shape, self._axis = xp, tuple(x.shape), axis % len(x.shape)
        operations = [Pass(name, self._shape, self._axis, groups, blocks) for name in PASSES]
        # An empty batch has no memory to hand to a kernel.
        self._measure, self._apply, self._reduce, self._input_gradient = (
            each.portably if 0 in self._shape else runner.kernel(each) for each in operations
        )

    def measure(self, x: Array, mask: Array | None) -> tuple[SplitMoments, Operands]:
        held = self.hold(x, None, mask)
        moments = SplitMoments(*self._measure(*held))
        return moments, Operands(held.x, held.mask, moments.pivot, moments.offset)

    def apply(self, held: Operands, matrices: Array, bias: Array | None) -> Array:
        y: Array = self._apply(*held._replace(matrices=matrices, bias=bias))[0]
        return y

    def reduce(self, dy: Array, held: Operands) -> tuple[Sums, Operands]:
        held = held._replace(dy=(dy := self._xp.contiguous(dy)))
        kept, outer = self._reduce(*held)
        total = kept
        if held.mask is not None:
            others = tuple(axis for axis in range(len(self._shape)) if axis != self._axis)
            total = self._xp.sum(self._xp.cast(dy, kept.dtype), axis=others)
        return Sums(total, kept, outer), held

    def input_gradient(
        self, held: Operands, matrices: Array, d_covariance: Array, offset: Array
    ) -> Array:
        operands = held._replace(matrices=matrices, d_covariance=d_covariance, bias=offset)
        dx: Array = self._input_gradient(*operands)[0]
        return dx

    def hold(self, x: Array, center: Array | None, mask: Array | None) -> Operands:
        if mask is not None:
            shape = self._xp.shape(x)
            positions = shape[: self._axis] + shape[self._axis + 1 :]
            mask = self._xp.broadcast_leading(mask, positions)
        return Operands(self._xp.contiguous(x), mask, center)

    def recenter(self, held: Operands, step: Array) -> Operands:
        return held._replace(offset=step if held.offset is None else held.offset + step)


class SmallFunction:
    """``function(xp, *constants, *arguments)``, for arguments that always have the same shapes.

    The constants are hashable, and the arguments are nests of arrays. The first call records the
    function. If it is beyond the kernels, as a decomposition is, it runs as it is written.
    """

    def __init__(
        self,
        runner: Runner,
        xp: Namespace,
        groups: Groups,
        function: Callable[..., Any],
        *constants: Any,
    ) -> None:
        self._runner, self._xp, self._groups = runner, xp, groups
        self._function, self._constants = function, constants
        self._run: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._run is None:
            self._run = self._fastest_form(arguments)
        return self._run(*arguments)

    def _fastest_form(self, examples: tuple[Any, ...]) -> Callable[..., Any]:
        xp, function, constants = self._xp, self._function, self._constants
        arrays, structure = flatten(examples)
        shapes = tuple(tuple(map(int, x.shape)) for x in arrays)  # They may be symbols.
        program = record(function, constants, structure, shapes, self._groups, xp.tf32)
        if program is None or any(x.dtype != xp.float32 for x in arrays):
            return partial(function, xp, *constants)
        kernel = self._runner.kernel(program)
        return lambda *arguments: unflatten(program.structure, kernel(*flatten(arguments)[0]))
