"""The compiled jobs on TensorFlow's tensors, as an op that is registered through its C API.

No graph that a user holds contains that op, so each can be saved, converted or compiled. A graph
calls a function of array operations. As TensorFlow prepares to run it on a CPU, its optimizer swaps
in a twin that holds the op, by the attribute ``api_implements`` that they share. A trace for XLA
calls the kernels as `on_tensorflow_xla` has them.
"""

import ctypes
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from bwref._arrays import tensorflow_private as private
from bwref._arrays.namespaces import namespace_of
from bwref._passes.cpu import library, on_tensorflow_xla
from bwref._passes.fused import Job, Kernel, Pass
from bwref._passes.protocol import Unavailable

MAX_BLOCK = 128
"""The widest matrices for which the kernels are faster than TensorFlow's own products."""

_C_API = (
    *("NumInputs", "NumOutputs", "GetInput", "AllocateOutput", "OpKernelContext_Failure"),
    *("TensorData", "NumDims", "Dim", "TensorElementCount", "DeleteTensor"),
    *("NewStatus", "SetStatus", "GetCode", "DeleteStatus"),
)


@dataclass(frozen=True)
class Runner:
    name: str
    instruction_set: str
    takes_chains = is_differentiable = True

    def kernel(self, job: Job) -> Kernel:
        if isinstance(job, Pass):  # so that all layers of one width share a trace
            job = replace(job, shape=Pass.any_batch(job.shape, job.axis))

        def run(*operands: Any) -> tuple[Any, ...]:
            present = tuple(x is not None for x in operands)
            given = [x for x in operands if x is not None]
            return _op_for(self.instruction_set, job, present)(given)

        return run


class _Op:
    """A job for operands of which those at ``present`` are given."""

    def __init__(self, instruction_set: str, job: Job, present: Sequence[bool]) -> None:
        self._name, self._job, self._present = _registered(instruction_set), job, present
        self._instruction_set = instruction_set
        self._batches = library.batch_operands(job, present)
        layout = [self._batches[-1] if self._batches else 0]
        for shape in job.shapes:
            layout += [-1] if None in shape else [len(shape), *shape]
        self._described = (np.frombuffer(library.encoded(job), np.int32), np.array(layout, "int64"))
        self._eager_constants: list[Any] = []
        self._twins: list[Any] = []
        self._for_xla: Any = None

    def __call__(self, given: Sequence[Any]) -> tuple[Any, ...]:
        if tf.executing_eagerly() and not private.may_be_recording():
            return self._eagerly(given)
        if private.has_tangents(given):
            return self._portably(given)

        # Training has its analytic backward pass. This serves second derivatives, and inference.
        @tf.custom_gradient
        def call(*given: Any) -> Any:
            with private.stop_recording():
                results = self._eagerly(given) if tf.executing_eagerly() else self._in_graph(given)
            return list(results), lambda *upstream: self._pull_back(given, upstream)

        # A gradient's graph can read only the graph that it differentiates, so copy into this one.
        return tuple(call(*(given if tf.executing_eagerly() else map(tf.identity, given))))

    def _constants(self) -> list[Any]:
        return [*map(tf.constant, self._described), tf.constant((), tf.float32)]

    def _natively(self, given: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, ...]:
        code, layout, empty = constants
        operands = library.with_absent(given, self._present, empty)
        return tuple(private.run_op(self._name, code, layout, operands, len(self._job.shapes)))

    def _portably(self, given: Sequence[Any]) -> tuple[Any, ...]:
        return self._job.portably(*library.with_absent(given, self._present))

    def _eagerly(self, given: Sequence[Any]) -> tuple[Any, ...]:
        self._eager_constants = self._eager_constants or self._constants()
        return self._natively(given, self._eager_constants)

    def _in_graph(self, given: Sequence[Any]) -> tuple[Any, ...]:
        self._twins = self._twins or self._traced(given)
        if private.in_xla():
            self._for_xla = self._for_xla or on_tensorflow_xla.traced(
                self._instruction_set, self._job, self._present, self._twins[0]
            )
            results = on_tensorflow_xla.call(self._for_xla, given)
        else:
            results = self._twins[0](*given)
        for result, shape in zip(results, self._job.shapes, strict=True):
            result.set_shape(given[0].shape if None in shape else shape)
        return tuple(results)

    def _traced(self, examples: Sequence[Any]) -> list[Any]:
        """The portable function and its twin, for batches of any lengths."""
        operands = library.with_absent(examples, self._present, examples[0])
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in operands]
        for index, spec in enumerate(specs):
            if index in self._batches:
                specs[index] = tf.TensorSpec(library.batch_shape(self._job))
            elif spec.dtype == tf.bool:  # the mask
                specs[index] = tf.TensorSpec([None] * spec.shape.rank, tf.bool)
        specs = [spec for spec, has in zip(specs, self._present, strict=True) if has]

        def whitening(*given: Any) -> Any:
            return self._portably(given)

        def fused_whitening(*given: Any) -> Any:
            return self._natively(given, self._constants())

        shared = {"api_implements": f"bwref_{uuid.uuid4().hex}"}
        twins = {whitening: shared, fused_whitening: shared | {"api_preferred_device": "CPU"}}
        with tf.init_scope():
            return [
                tf.function(
                    twin, autograph=False, experimental_attributes=attributes
                ).get_concrete_function(*specs)
                for twin, attributes in twins.items()
            ]

    @private.without_accumulators()
    def _pull_back(self, given: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            given = list(map(tf.identity, given))  # The copies are in this graph.
            tape.watch(sources := [x for x in given if x.dtype.is_floating])
            pairs = zip(self._portably(given), upstream, strict=True)
            results, gradients = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
        found = iter(tape.gradient(results, sources, list(map(tf.convert_to_tensor, gradients))))
        return [next(found) if x.dtype.is_floating else None for x in given]


_op_for = lru_cache(512)(_Op)


def obstacle(x: Any, instruction_set: str) -> str | None:
    if namespace_of(x).accelerated:
        return "TensorFlow has a GPU or a TPU"
    if private.has_remote_devices():
        return "TensorFlow may run the step in another process"
    compiled = tf.inside_function() and private.in_xla()
    if compiled and not on_tensorflow_xla.is_supported():
        return "under XLA, the fused passes need TensorFlow 2.22 or later"
    try:
        _registered(instruction_set)
        if compiled:
            on_tensorflow_xla.registered(instruction_set)
    except (AttributeError, OSError) as error:
        return Unavailable(f"this TensorFlow does not accept the fused passes: {error}")
    return None


@cache
def _registered(instruction_set: str) -> str:
    """Define the op and its kernel, and return its name."""
    framework = private.framework()
    own, name = library.load(instruction_set), f"Whitening{instruction_set.title()}"

    def call(function: str, *arguments: Any, result: Any = ctypes.c_void_p) -> Any:
        entry = getattr(framework, f"TF_{function}")
        entry.restype = result
        return result(entry(*arguments))

    def register(function: str, *arguments: Any) -> None:
        call(function, *arguments, status := call("NewStatus"))
        message = call("Message", status, result=ctypes.c_char_p).value
        call("DeleteStatus", status)
        if message:
            raise OSError(message.decode())

    addresses = [ctypes.cast(getattr(framework, f"TF_{x}"), ctypes.c_void_p) for x in _C_API]
    own.bw_use_tensorflow((ctypes.c_void_p * len(addresses))(*addresses), _threads())
    op = call("NewOpDefinitionBuilder", name.encode())
    for part, text in (
        *(("Attr", b"T: list(type)"), ("Attr", b"N: int"), ("Output", b"results: N * float")),
        *(("Input", b"code: int32"), ("Input", b"layout: int64"), ("Input", b"operands: T")),
    ):
        call(f"OpDefinitionBuilderAdd{part}", op, text)
    unknown_shapes = framework.TF_ShapeInferenceContextSetUnknownShape
    call("OpDefinitionBuilderSetShapeInferenceFunction", op, unknown_shapes)
    register("RegisterOpDefinition", op)
    kernel = call("NewKernelBuilder", name.encode(), b"CPU", None, own.bw_tensorflow, None)
    register("RegisterKernelBuilder", name.encode(), kernel)
    return name


def _threads() -> int:
    """As many as TensorFlow gives one op. Its C API does not lend the threads themselves."""
    wanted = tf.config.threading.get_intra_op_parallelism_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, wanted or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0) or cores or 1)
