"""The namespace ``xp``: all that shared code may ask of an array library."""

import math
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal, Protocol, TypeVar

import array_api_compat
import numpy as np
from numpy.typing import NDArray

from bwref._arrays.nests import flatten

T = TypeVar("T")
Engine = Literal["eager", "graph", "xla"]
Recorder = Literal["nothing", "autograd", "tracer"]

_BLOCKS, _LEAST_ROWS = 256, 512
"""How many blocks of threads fill a large GPU, and how many rows are worth one of them."""


class Array(Protocol):
    """An array of any supported library.

    It lacks ``@`` on purpose: products go through the namespace, which decides their precision.
    """

    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, key: Any, /) -> "Array": ...
    def __float__(self) -> float: ...
    def __int__(self) -> int: ...
    def __neg__(self) -> "Array": ...
    def __invert__(self) -> "Array": ...
    def __add__(self, other: Any, /) -> "Array": ...
    def __radd__(self, other: Any, /) -> "Array": ...
    def __sub__(self, other: Any, /) -> "Array": ...
    def __rsub__(self, other: Any, /) -> "Array": ...
    def __mul__(self, other: Any, /) -> "Array": ...
    def __rmul__(self, other: Any, /) -> "Array": ...
    def __truediv__(self, other: Any, /) -> "Array": ...
    def __rtruediv__(self, other: Any, /) -> "Array": ...
    def __floordiv__(self, other: Any, /) -> "Array": ...
    def __pow__(self, other: Any, /) -> "Array": ...
    def __and__(self, other: Any, /) -> "Array": ...
    def __or__(self, other: Any, /) -> "Array": ...
    def __eq__(self, other: object, /) -> Any: ...
    def __lt__(self, other: Any, /) -> Any: ...
    def __le__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...
    def __ge__(self, other: Any, /) -> Any: ...


class Namespace:
    """The functions of an array API module (revision 2024.12), and what whitening needs besides.

    A framework's subclass overrides what it does better, and adds gradients and compiling.

    Attributes:
        engine: What runs the operations: each by itself, TensorFlow's graph executor, or XLA.
        accelerated: Whether the step should be laid out for a GPU or TPU.
        compiling: Whether ``torch.compile`` or ``tf.function`` is recording the step, kernels too.
        half_types: The library's float16 and bfloat16, or none if it cannot multiply them.
        tf32: Whether `product` and `gram` round float32 operands to TensorFloat-32's ten bits.
        custom_gradients: Whether `with_gradient` can attach a rule. Some graphs cannot use one.
        differentiates: Whether the library has automatic differentiation, which `pull_back` needs.
        has_slow_eigh: Whether `eigh` makes the host wait for a device, or is a loop of rotations.
        has_slow_cholesky: Whether `is_definite` makes the host wait for a device.
        splits_long_sums: Whether `gram` must share out its rows to keep a GPU busy, as XLA does.
    """

    engine: Engine = "eager"
    accelerated = False
    compiling = False
    half_types: tuple[Any, ...] = ()
    tf32 = False
    custom_gradients = True
    differentiates = False
    has_slow_eigh = False
    has_slow_cholesky = False
    splits_long_sums = False

    # These parts of the standard are not functions that return one array.
    float32: Any
    linalg: Any
    finfo: Any
    nonzero: Any
    unstack: Callable[..., Sequence[Array]]

    def __init__(self, module: Any, device: Any = None) -> None:
        self._module = module
        self._device = device

    def __getattr__(self, name: str) -> Callable[..., Array]:
        function: Callable[..., Array] = getattr(self._module, name)
        return function

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def recorded_by(self, arrays: Any) -> Recorder:
        """What observes the operations on a nest of arrays, and so would miss a kernel's.

        "autograd" records them for a backward pass. A "tracer" is anything else, such as an export
        or ``vmap``, and is also the answer where the library cannot tell.
        """
        return "nothing" if isinstance(flatten(arrays)[0][0], np.ndarray) else "tracer"

    def run_step(
        self, function: Callable[..., tuple[Any, T]], x: Array, *others: Any
    ) -> tuple[Any, T]:
        """Call ``function(x, *others)`` with the framework's strict modes switched off.

        Only JAX has such modes: explicit sharding, and refusing to broadcast. The function returns
        an array that is sharded as ``x`` is, or None, and a nest that every device gets whole.
        """
        return function(x, *others)

    def warn_when_few(self, x: Array, axis: int, most: int, message: str) -> None:
        """Have a graph print ``message`` if ``x`` turns out to have at most ``most`` samples."""

    # Making and reshaping arrays

    def shape(self, x: Array) -> tuple[Any, ...]:
        """The shape, with a scalar array wherever a length is known only at run time."""
        return tuple(x.shape)

    def with_shape(self, x: Array, shape: Sequence[int | None]) -> Array:
        """``x``, known to have these lengths. A graph that lacked any checks them as it runs."""
        return x

    def array_like(self, value: Any, like: Array) -> Array:
        """A number or an array, in the library, device and dtype of ``like``."""
        return self._module.asarray(value, dtype=like.dtype, device=self._device)

    def identity(self, size: int, like: Array) -> Array:
        return self._module.eye(size, dtype=like.dtype, device=self._device)

    def pad_to(self, x: Array, shape: Sequence[int]) -> Array:
        """Append zeros along each axis until ``x`` has ``shape``."""
        for axis, length in enumerate(shape):
            if missing := length - x.shape[axis]:
                extent = (*x.shape[:axis], missing, *x.shape[axis + 1 :])
                zeros = self._module.zeros(extent, dtype=x.dtype, device=self._device)
                x = self.concat([x, zeros], axis=axis)
        return x

    def broadcast_leading(self, x: Array, shape: Sequence[Any]) -> Array:
        """``x``, which covers the first axes of ``shape`` as a mask does, in all of it."""
        for _ in shape[len(x.shape) :]:
            x = x[..., None]
        return self.broadcast_to(x, tuple(shape))

    def split(self, x: Array, lengths: Sequence[int]) -> list[Array]:
        """Cut the second axis into consecutive parts."""
        parts, start = [], 0
        for length in lengths:
            parts.append(x[:, start : start + length, ...])
            start += length
        return parts

    def indices(self, values: Any) -> Array:
        """Integers, or an array of them, in the library's type for indices and on its device."""
        kinds = self._module.__array_namespace_info__().default_dtypes(device=self._device)
        return self._module.asarray(values, dtype=kinds["indexing"], device=self._device)

    def counting(self, stop: Any) -> Array:
        """The `indices` from 0 up to ``stop``."""
        return self._module.arange(stop, dtype=self.indices(0).dtype, device=self._device)

    def rows(self, x: Array, indices: NDArray[Any]) -> Array:
        """The entries of the first axis at ``indices``."""
        return self.take(x, self.indices(indices), axis=0)

    def first_row(self, x: Array) -> Array:
        """The features of the first sample of (m, d) or (n, d, s); zeros if there is none."""
        if 0 in x.shape:
            return self._module.zeros(x.shape[1], dtype=x.dtype, device=self._device)
        # The product makes a copy. A view would keep the whole batch alive until the backward pass.
        return 1 * (x[0, :] if x.ndim == 2 else x[0, :, 0])

    def contiguous(self, x: Array) -> Array:
        """``x`` with its entries in row-major order in memory, if the library has strides."""
        return np.require(x, requirements=("C", "A")) if isinstance(x, np.ndarray) else x

    def cast(self, x: Array, dtype: Any) -> Array:
        """``x`` in ``dtype``, without a copy if it has that already."""
        return x if x.dtype == dtype else self.astype(x, dtype)

    def widen(self, x: Array) -> Array:
        """``x`` in float64 where the device has it, and otherwise unchanged."""
        dtypes = self._module.__array_namespace_info__().dtypes(device=self._device)
        return self.cast(x, dtypes.get("float64", x.dtype))

    def default_float(self) -> Any:
        """The floating-point dtype that the library gives a number on this device."""
        kinds = self._module.__array_namespace_info__().default_dtypes(device=self._device)
        return kinds["real floating"]

    def epsilon(self, x: Array) -> float:
        """The machine epsilon of the dtype of ``x``."""
        return float(self.finfo(x.dtype).eps)

    def is_concrete(self, x: Array) -> bool:
        """Whether the values of ``x`` can be read now, as they cannot while tracing."""
        return not array_api_compat.is_lazy_array(x)

    def is_plain(self, x: Array) -> bool:
        """Whether ``x`` is known to have values that nothing traces, records or differentiates."""
        return False

    def equality_test(self, x: Array) -> Callable[[Array], bool]:
        """Return a function that tells whether an array still equals today's ``x``.

        Caches use it to notice changed statistics. Both arrays must pass `is_plain`.
        """
        return lambda other: False

    def from_numpy(self, x: NDArray[Any], like: Array) -> Array:
        """A read-only NumPy array as a constant to go with ``like``."""
        return self.array_like(x, like)

    def to_numpy(self, x: Any) -> NDArray[Any]:
        """The values of ``x`` in main memory, which they may share with it."""
        if array_api_compat.is_numpy_array(x):
            return np.asarray(x)
        # DLPack shares memory, which NumPy cannot do with a GPU's.
        return x.get() if array_api_compat.is_cupy_array(x) else np.from_dlpack(x)

    # Products with the activations, which may use the device's reduced precision

    def without_tf32(self: T) -> T:
        """A namespace whose products keep all of float32, if the library can choose per product."""
        return self

    def sum_rows(self, x: Array) -> Array:
        return self.sum(x, axis=-2)

    def product(self, a: Array, b: Array) -> Array:
        """``a b``. A compiler that can fuse what follows leaves half-precision sums in float32."""
        return self.matmul(a, b)

    def gram(self, a: Array, b: Array) -> Array:
        """``aᵀ b``, in float32 if the operands are in half precision."""
        if not (self.splits_long_sums and len(a.shape) == 3):
            return self._gram(a, b)
        # A batched product gives each matrix one block of threads, however many rows it sums. So
        # the rows are shared out among more matrices.
        count, rows, _ = self.shape(a)
        shares = -(-_BLOCKS // count) if isinstance(count, int) else 1
        shares = min(shares, rows // _LEAST_ROWS) if isinstance(rows, int) else shares
        if shares < 2:
            return self._gram(a, b)
        even = rows - rows % shares
        total = self._gram_in_shares(a[:, :even, :], b[:, :even, :], shares)
        is_even = isinstance(rows, int) and even == rows
        return total if is_even else total + self._gram(a[:, even:, :], b[:, even:, :])

    def _gram_in_shares(self, a: Array, b: Array, shares: int) -> Array:
        count, rows, _ = self.shape(a)
        a, b = (self.reshape(x, (count, shares, rows // shares, x.shape[-1])) for x in (a, b))
        return self.sum(self._gram(a, b), axis=1)

    def _gram(self, a: Array, b: Array) -> Array:
        a, b = self._summable(a, b)
        return self.product(self.matrix_transpose(a), b)

    def gram_of_rows(self, a: Array, b: Array) -> Array:
        """``a bᵀ``, likewise."""
        a, b = self._summable(a, b)
        return self.product(a, self.matrix_transpose(b))

    def _summable(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Operands whose product is not rounded to half precision."""
        if a.dtype not in self.half_types:
            return a, b
        wide = self.cast(a, self.float32)
        return wide, wide if b is a else self.cast(b, self.float32)

    def affine(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        """The sum of the products of ``terms``, plus ``bias``."""
        total = self.product(*terms[0])
        for term in terms[1:]:
            total += self.product(*term)
        if bias is not None:
            total += bias
        return total

    # The small matrices

    def multi_dot(self, *matrices: Array) -> Array:
        """The product of the matrices, always in full precision."""
        return self.cast(reduce(self.matmul, map(self.for_multi_dot, matrices)), matrices[0].dtype)

    def for_multi_dot(self, matrices: Array) -> Array:
        """The matrices in the dtype that `multi_dot` works in, to convert them only once."""
        return self.widen(matrices) if self.tf32 else matrices

    def run_compiled(self, function: Callable[..., T], *arguments: Any) -> T:
        """``function(self, *arguments)``, as one program where many small steps are costly.

        An argument is a stack of matrices, a nest of tuples of arrays, or a hashable setting.
        """
        return function(self, *arguments)

    def convolution(self, x: Array, kernel: Array, stride: Sequence[int]) -> Array | None:
        """Of images with channels last, without padding. None unless it is fast and not rounded."""
        return None

    def diagonal(self, matrices: Array) -> Array:
        return self.linalg.diagonal(matrices)

    def diagonal_matrix(self, diagonals: Array) -> Array:
        return diagonals[..., None] * self.identity(diagonals.shape[-1], diagonals)

    def avoids_eigh(self, size: int) -> bool:
        """Whether `eigh` costs more than two hundred float64 products of matrices of this size."""
        return self.has_slow_eigh and size <= 256  # Larger float64 products are slow on most GPUs.

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues, and eigenvectors as columns."""
        values, vectors = self.linalg.eigh(matrices)
        return values, vectors

    def eigvalsh(self, matrices: Array) -> Array:
        return self.linalg.eigvalsh(matrices)

    def inverse_cholesky(self, matrices: Array) -> Array:
        """The inverse of the lower Cholesky factor."""
        # Inverting the upper factor never pivots, so the result is exactly triangular.
        upper = self.matrix_transpose(self.linalg.cholesky(matrices))
        return self.matrix_transpose(self.linalg.inv(upper))

    def is_definite(self, matrices: Array) -> Array:
        """Whether each symmetric matrix, whose diagonal is positive, is positive definite."""
        try:
            factor = self.linalg.cholesky(matrices)
        except ValueError:
            # NumPy raises for the whole stack; eigenvalues tell which of it failed.
            scale = self.sqrt(self.diagonal(matrices))
            correlation = matrices / scale[..., :, None] / scale[..., None, :]
            return self.linalg.eigvalsh(correlation)[..., 0] > 0
        return self.all(self.diagonal(factor) > 0, axis=-1)  # CuPy gives NaN, and does not raise.

    # Differentiation

    def stop_gradient(self, x: Array) -> Array:
        """``x``, hidden from automatic differentiation."""
        return x

    def always_reached(self, x: Array) -> Array:
        """``x``, but its backward pass runs even if no gradient arrives.

        A replica with an empty batch must not skip the exchanges that the others wait in.
        """
        return x

    def with_gradient(
        self,
        forward: Callable[[Any], Array],
        backward: Callable[[Array, Any], tuple[Array, ...]],
        primals: tuple[Array, ...],
        saved: Any,
    ) -> Array:
        """``forward(saved)``, whose gradients for ``primals`` are ``backward(upstream, saved)``.

        ``saved`` is a nest of tuples of arrays, and is all that is kept for the backward pass.
        A framework gets second derivatives by differentiating ``backward``, so ``saved`` must
        itself have been computed from ``primals`` by differentiable steps. Without
        `custom_gradients`, it differentiates ``forward`` instead.
        """
        return forward(saved)

    def pull_back(self, function: Callable[[Array], Array], x: Array, upstream: Array) -> Array:
        """The gradient of ``sum(upstream * function(x))``, which can itself be differentiated."""
        raise NotImplementedError("This array library cannot differentiate")


def is_dtensor(x: Any) -> bool:
    """Whether PyTorch has sharded ``x`` over a mesh. Importing ``DTensor`` would be slow."""
    return hasattr(x, "device_mesh")


def has_tf32(compute_capability: tuple[int, ...] | str | None) -> bool:
    """Whether a GPU has TF32 and bfloat16. Only NVIDIA's before Ampere, version 8, lack them."""
    if isinstance(compute_capability, str):  # NVIDIA's is "7.5", and AMD's "gfx90a".
        return not re.fullmatch(r"[1-7]\.\d", compute_capability)
    return compute_capability is None or compute_capability >= (8, 0)


_MOST_MULTIPLICATIONS = 2**23
"""A large GPU reads the factors of so many from its cache in about the time of one launch."""


def is_tiny(matrices: Sequence[Array]) -> bool:
    """Whether the products of these stacks would take less time than launching them."""
    shapes = [tuple(x.shape) for x in matrices]
    return all(isinstance(n, int) for shape in shapes for n in shape) and all(
        math.prod(shape) * max(shape[-2:]) <= _MOST_MULTIPLICATIONS for shape in shapes
    )


def product_by_sum(xp: Namespace, a: Array, b: Array) -> Array:
    """``a b`` in full precision, in the form that XLA needs the fewest kernels for on a GPU.

    There each product is a kernel. A sum of entrywise products shares one with its neighbours.
    """
    return xp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)
