"""The namespace for TensorFlow's tensors, which array-api-compat does not accept."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import tensorflow as tf

from bwref._arrays import tensorflow_private as private
from bwref._arrays.namespaces.base import (
    Namespace,
    Recorder,
    has_tf32,
    is_tiny,
    product_by_sum,
)
from bwref._arrays.nests import flatten

Array = Any  # In here an array is the framework's own, with whatever else that offers.

_KINDS = {"bool": "is_bool", "integral": "is_integer", "real floating": "is_floating"}


def _isdtype(dtype: Any, kinds: str | tuple[str, ...]) -> bool:
    return any(getattr(dtype, _KINDS[x]) for x in ([kinds] if isinstance(kinds, str) else kinds))


def _where(condition: Array, a: Any, b: Any) -> Array:
    # In a graph, a number that comes first would become float32, whatever the other is.
    return tf.where(condition, tf.constant(a, b.dtype) if isinstance(a, float) else a, b)


def _var(x: Array, correction: int) -> Array:
    count = tf.size(x, tf.int64)
    return tf.math.reduce_variance(x) * tf.cast(count / (count - correction), x.dtype)


# As much of the array API as this library uses.
_STANDARD = SimpleNamespace(
    abs=tf.abs,
    all=tf.reduce_all,
    any=tf.reduce_any,
    argsort=tf.argsort,
    astype=tf.cast,
    broadcast_to=tf.broadcast_to,
    concat=partial(tf.concat, axis=0),
    exp=tf.exp,
    finfo=lambda dtype: ml_dtypes.finfo(dtype.as_numpy_dtype),
    float32=tf.float32,
    isdtype=_isdtype,
    isfinite=tf.math.is_finite,
    linalg=SimpleNamespace(
        cholesky=tf.linalg.cholesky,
        diagonal=tf.linalg.diag_part,
        eigh=tf.linalg.eigh,
        eigvalsh=lambda x: tf.linalg.eigh(x)[0],  # TensorFlow's own has no gradient.
        inv=tf.linalg.inv,
        qr=tf.linalg.qr,
        svdvals=partial(tf.linalg.svd, compute_uv=False),
        vector_norm=tf.norm,
    ),
    log=tf.math.log,
    matmul=tf.matmul,
    matrix_transpose=tf.linalg.matrix_transpose,
    max=tf.reduce_max,
    mean=tf.reduce_mean,
    min=tf.reduce_min,
    nonzero=lambda x: tf.unstack(tf.where(x), axis=1),
    permute_dims=tf.transpose,
    sqrt=tf.sqrt,
    stack=tf.stack,
    sum=tf.reduce_sum,
    take=tf.gather,
    tril=lambda x: tf.linalg.band_part(x, -1, 0),
    unstack=tf.unstack,
    var=_var,
    where=_where,
    zeros_like=tf.zeros_like,
)


class TensorFlowNamespace(Namespace):
    half_types = (tf.float16, tf.bfloat16)
    differentiates = True

    def __init__(self, *, exact: bool = False) -> None:
        super().__init__(_STANDARD)
        self.compiling = traced = tf.inside_function()
        # Eager calls are laid out as a graph's are, so that both round alike.
        self.engine = "xla" if traced and private.in_xla() else "graph"
        self.custom_gradients = not (traced and private.saving_without_custom_gradients())
        self._stays_in_this_process = traced and not (exact or private.is_saving())
        self._on_gpu = bool(tf.config.get_visible_devices("GPU"))
        reduced = not exact and tf.config.experimental.tensor_float_32_execution_enabled()
        self.tf32 = self._on_gpu and reduced and _have_tf32()
        # A remote TPU is only a logical device, and listing those would start the runtime.
        on_tpu = isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy)
        on_tpu = on_tpu or bool(tf.config.get_visible_devices("TPU"))
        self.accelerated = (self._on_gpu or on_tpu) and not exact
        calls_cuda = self._on_gpu and self.accelerated and self.engine != "xla"
        self.has_slow_cholesky = self.splits_long_sums = calls_cuda
        self.has_slow_eigh = self.engine == "xla" or calls_cuda
        self._uses_xla_dot = self.engine == "xla" and self.custom_gradients
        # A TPU multiplies float32 in bfloat16 unless a product asks for more.
        self._rounds_to_bfloat16 = reduced and on_tpu

    def without_tf32(self) -> "TensorFlowNamespace":
        # TensorFlow cannot choose per product, so this suits a graph that will run elsewhere.
        return TensorFlowNamespace(exact=True)

    def recorded_by(self, arrays: Any) -> Recorder:
        if private.has_tangents(tensors := flatten(arrays)[0]):
            return "tracer"
        if not tf.executing_eagerly():  # Any graph may be differentiated later.
            return "autograd" if self._stays_in_this_process else "tracer"
        return "autograd" if private.is_on_a_tape(tensors) else "nothing"

    def shape(self, x: Array) -> tuple[Any, ...]:
        if x.shape.is_fully_defined():
            return tuple(x.shape)
        dynamic = tf.shape(x)
        return tuple(dynamic[i] if n is None else n for i, n in enumerate(x.shape))

    def with_shape(self, x: Array, shape: Sequence[int | None]) -> Array:
        return x if x.shape.is_subtype_of(tf.TensorShape(shape)) else tf.ensure_shape(x, shape)

    def reshape(self, x: Array, shape: Sequence[Any]) -> Array:
        # An op that changes nothing still takes time to trace, and keeps its neighbours unfused.
        same = len(shape) == len(x.shape) == 2 and isinstance(shape[1], int)
        return x if same and shape[1] == x.shape[1] else tf.reshape(x, shape)

    def array_like(self, value: Any, like: Array) -> Array:
        # tf.cast would round a Python float through float32.
        return tf.cast(value, like.dtype) if tf.is_tensor(value) else tf.constant(value, like.dtype)

    def default_float(self) -> Any:
        return tf.float32

    def warn_when_few(self, x: Array, axis: int, most: int, message: str) -> None:
        if private.in_xla() or private.is_saving():
            return
        entries = tf.size(x, tf.int64)  # The host knows this without asking the device.

        def warn() -> Any:
            return tf.cond(
                (entries > 0) & (entries <= most * x.shape[axis]),
                lambda: tf.raw_ops.Print(input=0, data=[], message=message, first_n=1),
                lambda: tf.constant(0),
            )

        # A condition that a GPU computed would make the host wait for it.
        with tf.device("CPU:0"):
            # XLA has no operation that prints, and may be given this very graph later.
            private.outside_xla(warn, lambda: tf.constant(0))

    def indices(self, values: Any) -> Array:
        return tf.cast(values, tf.int32)

    def counting(self, stop: Any) -> Array:
        return tf.range(stop)

    def identity(self, size: int, like: Array) -> Array:
        return tf.eye(size, dtype=like.dtype)

    def pad_to(self, x: Array, shape: Sequence[int]) -> Array:
        missing = [(0, 0 if n == had else n - had) for n, had in zip(shape, x.shape, strict=True)]
        return x if tuple(shape) == tuple(x.shape) else tf.pad(x, missing)

    def split(self, x: Array, lengths: Sequence[int]) -> list[Array]:
        return list(tf.split(x, lengths, axis=1))

    def first_row(self, x: Array) -> Array:
        # A sum over no rows is zero, so this holds for a batch that turns out empty.
        return tf.reduce_sum(x[:1], 0) if len(x.shape) == 2 else tf.reduce_sum(x[:1, :, :1], (0, 2))

    def widen(self, x: Array) -> Array:
        return self.cast(x, tf.float64)

    def is_concrete(self, x: Array) -> bool:
        return not tf.is_symbolic_tensor(x)

    def to_numpy(self, x: Array) -> Array:
        return x.numpy()

    def is_plain(self, x: Array) -> bool:
        return bool(tf.executing_eagerly()) and not private.may_be_recording()

    def equality_test(self, x: Array) -> Callable[[Array], bool]:
        # A variable that shares its memory with a tensor takes new memory when it is written.
        return lambda other: other.dtype == x.dtype and bool(tf.reduce_all(tf.equal(other, x)))

    def sum_rows(self, x: Array) -> Array:
        # This op is the same sum. It is a third faster on a CPU, but not deterministic on a GPU.
        if len(x.shape) == 2 and not self._on_gpu:
            return tf.raw_ops.BiasAddGrad(out_backprop=x)
        return super().sum_rows(x)

    def _needs_xla_dot(self, a: Array) -> bool:
        """Whether TensorFlow's own product would round too much, and XLA's can stand in."""
        is_rounded = self._rounds_to_bfloat16 and a.dtype == tf.float32
        if is_rounded and not self._uses_xla_dot:
            warnings.warn(
                "Outside a compiled function, a TPU multiplies float32 in bfloat16, which is too "
                "coarse for whitening. Use `jit_compile=True`, or call "
                "`tf.config.experimental.enable_tensor_float_32_execution(False)`.",
                stacklevel=1,
            )
        return self._uses_xla_dot and (is_rounded or a.dtype in self.half_types)

    def product(self, a: Array, b: Array) -> Array:
        return _xla_dot(a, b) if self._needs_xla_dot(a) else a @ b

    def _gram(self, a: Array, b: Array) -> Array:
        if self._needs_xla_dot(a):
            return _xla_dot(self.matrix_transpose(a), b)
        return tf.matmul(*self._summable(a, b), transpose_a=True)

    def gram_of_rows(self, a: Array, b: Array) -> Array:
        if self._rounds_to_bfloat16 and self._needs_xla_dot(a):
            return _xla_dot(a, self.matrix_transpose(b))
        return tf.matmul(*self._summable(a, b), transpose_b=True)

    def affine(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        if bias is None or len(bias.shape) > 1 or self._rounds_to_bfloat16:
            return super().affine(terms, bias)
        # TensorFlow fuses a product with this form of addition, and with no other.
        first, *others = (a @ b for a, b in terms)
        return sum(others, tf.nn.bias_add(first, bias))

    def multi_dot(self, *matrices: Array) -> Array:
        if self._on_gpu and self._uses_xla_dot and is_tiny(matrices):
            return reduce(partial(product_by_sum, self), matrices)
        is_coarse = self.tf32 or self._rounds_to_bfloat16
        if is_coarse and self._uses_xla_dot and matrices[0].dtype == tf.float32:
            return reduce(_xla_dot, matrices)
        return super().multi_dot(*matrices)

    def convolution(self, x: Array, kernel: Array, stride: Sequence[int]) -> Array | None:
        is_exact = x.dtype == tf.float32 and not (self._on_gpu or self.accelerated)
        return tf.nn.conv2d(x, kernel, stride, "VALID") if is_exact else None

    def for_multi_dot(self, matrices: Array) -> Array:
        return matrices if self._uses_xla_dot else super().for_multi_dot(matrices)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        if not (tf.inside_function() and private.in_xla()):
            return super().eigh(matrices)
        # XLA would stop its Jacobi sweeps at 1e-6 of the matrix's norm, even in float64, which
        # leaves small eigenvalues wrong.
        values, vectors = private.xla_eigh(matrices, self.epsilon(matrices))
        shape = matrices.shape
        return tf.ensure_shape(values, shape[:-1]), tf.ensure_shape(vectors, shape)

    def inverse_cholesky(self, matrices: Array) -> Array:
        identity = tf.broadcast_to(
            self.identity(matrices.shape[-1], matrices), self.shape(matrices)
        )
        return tf.linalg.triangular_solve(tf.linalg.cholesky(matrices), identity)

    def is_definite(self, matrices: Array) -> Array:
        return tf.linalg.cholesky(matrices)[..., -1, -1] > 0  # a failure is NaN

    def pull_back(self, function: Callable[[Array], Array], x: Array, upstream: Array) -> Array:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x := tf.identity(x))  # The copy is in this graph, as ``x`` may not be.
            y = function(x)
        return tape.gradient(y, x, upstream, unconnected_gradients="zero")

    def stop_gradient(self, x: Array) -> Array:
        return tf.stop_gradient(x)

    def with_gradient(
        self,
        forward: Callable[[Any], Array],
        backward: Callable[[Array, Any], tuple[Array, ...]],
        primals: tuple[Array, ...],
        saved: Any,
    ) -> Array:
        if not self.custom_gradients:
            return forward(saved)
        if tf.inside_function():
            # A gradient's graph can read only the graph that it differentiates. Where that is
            # itself a gradient's, `saved` comes from the one before.
            graph = tf.compat.v1.get_default_graph()
            saved = tf.nest.map_structure(
                lambda x: (
                    tf.identity(x) if tf.is_symbolic_tensor(x) and x.graph is not graph else x
                ),
                saved,
            )

        # The value is an argument, so that TensorFlow finds no captured tensors to search
        # for variables.
        @tf.custom_gradient
        def attach(value: Array, *primals: Array) -> tuple[Array, Callable[[Array], Any]]:
            # A gather downstream sends IndexedSlices.
            return value, lambda upstream: (None, *backward(tf.convert_to_tensor(upstream), saved))

        return attach(forward(saved), *primals)


@cache
def _have_tf32() -> bool:
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    versions = [each.get("compute_capability") for each in details]
    return not versions or any(map(has_tf32, versions))


def _xla_dot(a: Array, b: Array) -> Array:
    """``a b`` in all of float32, which TensorFlow's own products cannot choose one by one."""
    if a.shape[:-2] != b.shape[:-2]:
        leading = tf.broadcast_dynamic_shape(tf.shape(a)[:-2], tf.shape(b)[:-2])
        a, b = (tf.broadcast_to(x, tf.concat([leading, tf.shape(x)[-2:]], 0)) for x in (a, b))

    @tf.custom_gradient
    def product(a: Array, b: Array) -> tuple[Array, Callable[[Array], Any]]:
        def backward(upstream: Array) -> tuple[Array, Array]:
            left, right = (tf.linalg.matrix_transpose(tf.cast(x, tf.float32)) for x in (a, b))
            upstream = tf.convert_to_tensor(upstream)
            d_a, d_b = _xla_dot(upstream, right), _xla_dot(left, upstream)
            return tf.cast(d_a, a.dtype), tf.cast(d_b, b.dtype)

        return private.xla_dot(a, b), backward

    return product(a, b)
