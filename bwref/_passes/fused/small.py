"""A function of the small matrices that runs as one kernel, if it can."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Namespace
from bwref._arrays.nests import flatten, unflatten
from bwref._passes.fused import Runner, programs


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
        program = programs.record(function, constants, structure, shapes, self._groups, xp.tf32)
        if program is None or any(x.dtype != xp.float32 for x in arrays):
            return partial(function, xp, *constants)
        kernel = self._runner.kernel(program)
        return lambda *arguments: unflatten(program.structure, kernel(*flatten(arguments)[0]))
