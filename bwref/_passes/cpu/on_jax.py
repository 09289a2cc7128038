"""The compiled passes and programs as a JAX primitive.

A trace does not know where it will run. So the primitive becomes compiled code only when it is
lowered for one CPU. Otherwise, and under every transformation, it is array operations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from bwref._passes.cpu import library
from bwref._passes.fused import Kernel, Pass, Program

_pass = Primitive("whitening_pass")
_pass.multiple_results = True


MAX_BLOCK = 96
"""The widest matrices for which the kernels are faster than XLA's own products."""


@dataclass(frozen=True)
class Runner:
    name: str
    instruction_set: str
    takes_chains, is_differentiable = False, True

    def kernel(self, job: Pass | Program) -> Kernel:
        target = _target(self.instruction_set)

        def run(*operands: Any) -> tuple[Any, ...]:
            present = tuple(x is not None for x in operands)
            given = (x for x in operands if x is not None)
            return tuple(_pass.bind(*given, job=job, present=present, target=target))

        return run


def obstacle(x: Any, instruction_set: str) -> str | None:
    if jax.__version_info__ < (0, 10):
        return "the fused passes need JAX 0.10 or later"
    if jax.default_backend() != "cpu":
        return "JAX does not run on the CPU"
    if not all(isinstance(length, int) for length in x.shape):
        return "the shape is symbolic"
    if not (jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty):
        return "the array belongs to a mesh of devices"
    try:
        _target(instruction_set)
    except jax.errors.JaxRuntimeError as error:
        return f"this JAX does not accept the fused passes: {error}"
    return None


@cache
def _target(instruction_set: str) -> str:
    name, handler = f"bwref_{instruction_set}", library.load(instruction_set).bw_xla
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def _portably(*arrays: Any, job: Pass | Program, present: Sequence[bool], target: str) -> Any:
    with jax.numpy_rank_promotion("allow"):
        # JAX hands over constants as NumPy's, and the namespace is read from an operand.
        return list(job.portably(*library.with_absent([jnp.asarray(x) for x in arrays], present)))


def _natively(*arrays: Any, job: Pass | Program, present: Sequence[bool], target: str) -> Any:
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in job.shapes]
    operands = library.with_absent(arrays, present, jnp.zeros(0, np.float32))
    code = np.frombuffer(library.encoded(job), np.int32)
    return jax.ffi.ffi_call(target, results)(*operands, code=code)


def _lower_for_cpu(context: Any, *values: Any, **settings: Any) -> Any:
    module = context.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    function = _natively if alone and not module.lowering_parameters.for_export else _portably
    return mlir.lower_fun(partial(function, **settings))(context, *values)


def _as_function_of(places: Sequence[int], arrays: Any, settings: Any) -> Any:
    """The portable pass as a function of the operands at ``places``. The others are ``arrays``."""

    def portably(*moved: Any) -> Any:
        changed = dict(zip(places, moved, strict=True))
        return _portably(*(changed.get(i, x) for i, x in enumerate(arrays)), **settings)

    return portably


def _jvp(primals: Any, tangents: Any, **settings: Any) -> Any:
    # A training step uses the analytic backward pass, and the compiler then drops these tangents.
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    portably = _as_function_of(moving, primals, settings)
    if isinstance(job := settings["job"], Pass) and job.name == "measure":
        portably = jax.checkpoint(portably)  # Or eager code would keep a centred copy of x.
    points, directions = ([each[i] for i in moving] for each in (primals, tangents))
    return _pass.bind(*primals, **settings), jax.jvp(portably, points, directions)[1]


def _transposed(upstream: Any, *arrays: Any, **settings: Any) -> Any:
    linear = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}
    portably = _as_function_of(list(linear), arrays, settings)
    zeros = [jnp.zeros(x.shape, x.dtype) for x in linear.values()]
    found = iter(jax.vjp(portably, *zeros)[1](list(map(ad.instantiate_zeros, upstream))))
    return [next(found) if i in linear else None for i in range(len(arrays))]


def _batched(arrays: Any, axes: Any, **settings: Any) -> Any:
    results = jax.vmap(partial(_portably, **settings), tuple(axes))(*arrays)
    return results, [0] * len(results)


_pass.def_impl(partial(xla.apply_primitive, _pass))
_pass.def_abstract_eval(
    lambda *_, job, **__: [jax.core.ShapedArray(x, np.float32) for x in job.shapes]
)
mlir.register_lowering(_pass, mlir.lower_fun(_portably))
mlir.register_lowering(_pass, _lower_for_cpu, platform="cpu")
ad.primitive_jvps[_pass] = _jvp
ad.primitive_transposes[_pass] = _transposed
batching.primitive_batchers[_pass] = _batched
