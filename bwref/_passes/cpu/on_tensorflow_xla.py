"""The compiled jobs in a TensorFlow graph that XLA compiles, as custom calls.

XLA runs no op of TensorFlow's C API. So the handler that JAX uses is registered with TensorFlow's
own copy of XLA, and called from a StableHLO module of one instruction.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from bwref._arrays import tensorflow_private as private
from bwref._passes.cpu import library
from bwref._passes.fused import Job

_OLDEST = (2, 22)
_REGISTER_HANDLER = 9  # its place in XLA's table of functions, which `xla.h` has as `Api`
_ELEMENTS = {tf.float32: "f32", tf.bool: "i1", tf.int32: "i32", tf.int64: "i64"}
_UNSAVEABLE = (
    "This training step was traced for XLA with the fused kernels of batch-whitening, which a "
    "saved model could not run by itself. Save the `tf.function` in place of its concrete "
    "function, so that it is traced again, or trace it with BWREF_KERNELS=portable."
)


class _Registration(ctypes.Structure):
    """``XLA_FFI_Handler_Register_Args``."""

    _fields_ = (
        *(("size", ctypes.c_size_t), ("extension", ctypes.c_void_p)),
        *(("name", ctypes.c_char_p), ("name_length", ctypes.c_size_t)),
        *(("platform", ctypes.c_char_p), ("platform_length", ctypes.c_size_t)),
        ("stages", ctypes.c_void_p * 5),  # of which the fourth is the execution
        ("traits", ctypes.c_uint32),
    )


def is_supported() -> bool:
    return tuple(map(int, tf.__version__.split(".")[:2])) >= _OLDEST


@cache
def registered(instruction_set: str) -> str:
    """Give XLA the handler, and return its name."""
    name, platform = f"bwref_{instruction_set}".encode(), b"Host"
    arguments = _Registration(
        ctypes.sizeof(_Registration), None, name, len(name), platform, len(platform)
    )
    arguments.stages[3] = ctypes.cast(library.load(instruction_set).bw_xla, ctypes.c_void_p)
    functions = private.framework().XLA_FFI_GetApi
    functions.restype = ctypes.POINTER(ctypes.c_void_p)
    register = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(functions()[_REGISTER_HANDLER])
    if register(ctypes.addressof(arguments)):
        raise OSError("its XLA refused the handler")
    return name.decode()


def traced(instruction_set: str, job: Job, present: Sequence[bool], portably: Any) -> Any:
    """A concrete function like ``portably``, of the job's operands that are ``present``.

    It asks for XLA itself, since TensorFlow may use a trace for XLA outside it too.
    """
    batches = [sum(present[:index]) for index in library.batch_operands(job, present)]

    def natively(given: Sequence[Any]) -> list[Any]:
        operands = [
            tf.reshape(x, tf.shape(given[0])) if index in batches[1:] else x  # a check of dy
            for index, x in enumerate(given)
        ]
        shapes = [tuple(operands[0].shape) if None in shape else shape for shape in job.shapes]
        module = _module(registered(instruction_set), job, present, operands, shapes)
        return private.xla_module(module, operands, shapes)

    def fused_whitening(*given: Any) -> Any:
        if not batches:
            return natively(given)
        # A length that depends on the data, as after `tf.boolean_mask`, looks like any unknown one.
        # XLA then pads the array, and gives it to no custom call. So the kernels get the padded
        # array, and run only if it has no padding. For fixed lengths, XLA folds all this away.
        padded = list(map(private.with_padding, given))
        is_whole = [tf.size(a) == tf.size(b) for a, b in zip(given, padded, strict=True)]
        return tf.cond(
            tf.reduce_all(is_whole), lambda: natively(padded), lambda: list(portably(*given))
        )

    function = tf.function(fused_whitening, autograph=False, jit_compile=True)
    with tf.init_scope():
        return function.get_concrete_function(*portably.structured_input_signature[0])


def call(function: Any, given: Sequence[Any]) -> Any:
    """Call what `traced` gave, in the graph that is being traced."""
    private.forbid_saving(_UNSAVEABLE)
    return function(*given)


def _module(
    target: str, job: Job, present: Sequence[bool], given: Sequence[Any], shapes: Sequence[Any]
) -> str:
    """A function of one custom call. XLA fills in each unknown length as it compiles."""
    parameters = {f"%x{index}": _type(x.shape, x.dtype) for index, x in enumerate(given)}
    types, lines = dict(parameters), list[str]()

    def define(kind: str, instruction: str) -> str:
        types[name := f"%{len(lines)}"] = kind
        lines.append(f"{name} = stablehlo.{instruction}")
        return name

    def signature(names: Sequence[str], result: str) -> str:
        return f"({', '.join(types[name] for name in names)}) -> ({result})"

    def constant(values: Sequence[int], dtype: Any) -> str:
        kind = _type([len(values)], dtype)
        return define(kind, f"constant dense<{list(values) or ''}> : {kind}")

    def length(axis: int) -> str:
        scalar, vector = _type([], tf.int32), _type([1], tf.int32)
        name = define(
            scalar, f"get_dimension_size %x0, dim = {axis} : {signature(['%x0'], scalar)}"
        )
        return define(vector, f"reshape {name} : {signature([name], vector)}")

    def as_operand(shape: Sequence[Any]) -> str:
        if None not in shape:
            return constant(shape, tf.int32)
        parts, kind = list(map(length, range(len(shape)))), _type([len(shape)], tf.int32)
        return define(kind, f"concatenate {', '.join(parts)}, dim = 0 : {signature(parts, kind)}")

    operands = library.with_absent(list(parameters), present, constant([], tf.float32))
    places = list(range(len(operands), len(operands) + len(shapes)))
    operands += map(as_operand, shapes)
    results = ", ".join(map(_type, shapes))
    code = ", ".join(map(str, np.frombuffer(library.encoded(job), np.int32)))
    return f"""module attributes {{jax.uses_shape_polymorphism = true}} {{
      func.func @main({", ".join(map(": ".join, parameters.items()))}) -> ({results}) {{
        {" ".join(lines)}
        %r:{len(shapes)} = stablehlo.custom_call @{target}({", ".join(operands)}) {{
          api_version = 4 : i32,
          backend_config = {{code = array<i32: {code}>}},
          indices_of_shape_operands = dense<{places}> : {_type([len(places)], tf.int64)}
        }} : {signature(operands, results)}
        return {", ".join(f"%r#{index}" for index in range(len(shapes)))} : {results}
      }}
    }}"""


def _type(shape: Sequence[int | None], dtype: Any = tf.float32) -> str:
    """An array's type, as StableHLO writes it: ``tensor<?x4xf32>``."""
    lengths = "".join(f"{'?' if length is None else length}x" for length in shape)
    return f"tensor<{lengths}{_ELEMENTS[dtype]}>"
