"""Every use of TensorFlow's private API. A release that renames something is mended here."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.eager import context, execute, forwardprop_util, record
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops import control_flow_switch_case, control_flow_util
from tensorflow.python.saved_model import save_context


def in_xla() -> bool:
    """Whether XLA will compile the graph being traced."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def outside_xla(on_cpu: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A choice that is made when the graph runs. XLA never compiles ``on_cpu``."""
    return control_flow_switch_case.execute_fn_for_device({"CPU": on_cpu}, otherwise)


def xla_eigh(matrices: Any, tolerance: float) -> Any:
    return gen_xla_ops.xla_self_adjoint_eig(matrices, lower=True, max_iter=100, epsilon=tolerance)


def xla_dot(a: Any, b: Any) -> Any:
    """``a b`` for stacks of one shape, summed and returned in float32, and never in TF32."""
    rank = len(a.shape)
    axes = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=[rank - 1],
        rhs_contracting_dimensions=[rank - 2],
        lhs_batch_dimensions=range(rank - 2),
        rhs_batch_dimensions=range(rank - 2),
    )
    level = "HIGHEST" if a.dtype == tf.float32 else "DEFAULT"
    precision = xla_data_pb2.PrecisionConfig(operand_precision=[level, level])
    return gen_xla_ops.xla_dot_v2(
        a, b, axes.SerializeToString(), precision.SerializeToString(), tf.float32
    )


def xla_module(text: str, operands: Sequence[Any], shapes: Sequence[Any]) -> list[Any]:
    """The float32 results, of these ``shapes``, of a StableHLO module for a CPU."""
    types = [tf.float32] * len(shapes)
    return list(gen_xla_ops.xla_call_module(operands, 9, text, shapes, types, platforms=["CPU"]))


def with_padding(x: Any) -> Any:
    """``x`` as XLA stores it: any length that depends on the data is at its upper bound."""
    padded = x
    for axis in (axis for axis, length in enumerate(x.shape) if length is None):
        padded = gen_xla_ops.xla_remove_dynamic_dimension_size(padded, axis)
    padded.set_shape(x.shape)
    return padded


def forbid_saving(reason: str) -> None:
    """Have ``tf.saved_model.save`` refuse the graph being traced, and those around it."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph.mark_as_unsaveable(reason)
        graph = graph.outer_graph


def framework() -> ctypes.CDLL:
    """The shared library that has TensorFlow's C API."""
    paths = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))
    return ctypes.CDLL(str(paths[0]) if paths else "libtensorflow_framework")


def run_op(name: str, code: Any, layout: Any, operands: Sequence[Any], results: int) -> Any:
    """The op of the fused passes, which has no Python wrapper. Nothing records its gradient."""
    if not tf.executing_eagerly():
        inputs = {"code": code, "layout": layout, "operands": operands}
        return op_def_library.apply_op(name, **inputs, N=results)
    attributes = ("T", [x.dtype.as_datatype_enum for x in operands], "N", results)
    arguments = ([code, layout, *operands], attributes, context.context())
    return execute.execute(name.encode(), results, *arguments)


def has_remote_devices() -> bool:
    return context.context().get_server_def() is not None


stop_recording = record.stop_recording

without_accumulators = forwardprop_util.push_forwardprop_state
"""A scope for a new tape, which records nothing while a ``ForwardAccumulator`` is at work."""


def may_be_recording() -> bool:
    """Whether a gradient tape may be recording."""
    return bool(record.could_possibly_record())


def is_on_a_tape(tensors: Sequence[Any]) -> bool:
    return bool(record.should_record_backprop(tensors))


def has_tangents(tensors: Sequence[Any]) -> bool:
    """Whether a ``ForwardAccumulator`` follows any."""
    return bool(forwardprop_util.pack_tangents(tensors)[1])


def is_saving() -> bool:
    """Whether a SavedModel is being written."""
    return bool(save_context.in_save_context())


def saving_without_custom_gradients() -> bool:
    return is_saving() and save_context.get_save_options().experimental_custom_gradients is False
