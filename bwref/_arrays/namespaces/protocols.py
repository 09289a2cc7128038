"""What the code may ask of an array, and of the namespace ``xp`` that goes with it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")
Axes = int | tuple[int, ...] | None
Engine = Literal["eager", "graph", "xla"]
Watcher = Literal["nothing", "autograd", "tracer"]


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


class Standard(Protocol):
    """The part of the array API standard (2024.12) that a layer's step uses."""

    @property
    def float32(self) -> Any: ...

    def abs(self, x: Array, /) -> Array: ...
    def all(self, x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array: ...
    def astype(self, x: Array, dtype: Any, /) -> Array: ...
    def broadcast_to(self, x: Array, shape: Sequence[Any], /) -> Array: ...
    def concat(self, arrays: Sequence[Array], /, *, axis: int = 0) -> Array: ...
    def exp(self, x: Array, /) -> Array: ...
    def finfo(self, dtype: Any, /) -> Any: ...
    def isfinite(self, x: Array, /) -> Array: ...
    def matrix_transpose(self, x: Array, /) -> Array: ...
    def max(self, x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array: ...
    def min(self, x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array: ...
    def permute_dims(self, x: Array, axes: Sequence[int], /) -> Array: ...
    def reshape(self, x: Array, shape: Sequence[Any], /) -> Array: ...
    def sqrt(self, x: Array, /) -> Array: ...
    def stack(self, arrays: Sequence[Array], /) -> Array: ...
    def sum(self, x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array: ...
    def take(self, x: Array, indices: Array, /, *, axis: int) -> Array: ...
    def tril(self, x: Array, /) -> Array: ...
    def unstack(self, x: Array, /) -> Sequence[Array]: ...
    def where(self, condition: Array, a: Array | float, b: Array | float, /) -> Array: ...


class Arithmetic(Standard, Protocol):
    """What a whitening method computes with: operations on stacks of small matrices."""

    def shape(self, x: Array) -> tuple[Any, ...]:
        """The shape, with a scalar array wherever a length is known only at run time."""

    def with_shape(self, x: Array, shape: Sequence[int | None]) -> Array:
        """``x``, known to have these lengths. A graph that lacked any checks them as it runs."""

    def array_like(self, value: Any, like: Array) -> Array:
        """A number or an array, in the library, device and dtype of ``like``."""

    def identity(self, size: int, like: Array) -> Array: ...

    def pad_to(self, x: Array, shape: Sequence[int]) -> Array:
        """Append zeros along each axis until ``x`` has ``shape``."""

    def cast(self, x: Array, dtype: Any) -> Array:
        """``x`` in ``dtype``, without a copy if it has that already."""

    def widen(self, x: Array) -> Array:
        """``x`` in float64 where the device has it, and otherwise unchanged."""

    def epsilon(self, x: Array) -> float:
        """The machine epsilon of the dtype of ``x``."""

    def multi_dot(self, *matrices: Array) -> Array:
        """The product of the matrices, always in full precision."""

    def for_multi_dot(self, matrices: Array) -> Array:
        """The matrices in the dtype that `multi_dot` works in, to convert them only once."""

    def diagonal(self, matrices: Array) -> Array: ...

    def diagonal_matrix(self, diagonals: Array) -> Array: ...

    def avoids_eigh(self, size: int) -> bool:
        """Whether `eigh` costs more than two hundred float64 products of matrices of this size."""

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues, and eigenvectors as columns."""

    def inverse_cholesky(self, matrices: Array) -> Array:
        """The inverse of the lower Cholesky factor."""

    def is_definite(self, matrices: Array) -> Array:
        """Whether each symmetric matrix, whose diagonal is positive, is positive definite."""


class Activations(Protocol):
    """What the portable passes need besides, to lay out and multiply a large batch.

    These products may use the device's reduced precision. Those of half-precision operands are
    summed in float32.
    """

    @property
    def engine(self) -> Engine:
        """What runs the operations: each by itself, TensorFlow's graph executor, or XLA."""

    @property
    def accelerated(self) -> bool:
        """Whether the step should be laid out for a GPU or TPU."""

    @property
    def compiling(self) -> bool:
        """Whether ``torch.compile`` is recording the step. It records kernels too."""

    @property
    def half_types(self) -> tuple[Any, ...]:
        """The library's float16 and bfloat16, in that order, or none if it cannot multiply them."""

    @property
    def tf32(self) -> bool:
        """Whether `product` and `gram` round float32 operands to TensorFloat-32's ten bits."""

    def without_tf32(self: T) -> T:
        """A namespace whose products keep all of float32, if the library can choose per product."""

    def indices(self, values: Any) -> Array:
        """Integers, or an array of them, in the library's type for indices and on its device."""

    def counting(self, stop: Any) -> Array:
        """The `indices` from 0 up to ``stop``."""

    def split(self, x: Array, lengths: Sequence[int]) -> list[Array]:
        """Cut the second axis into consecutive parts."""

    def first_row(self, x: Array) -> Array:
        """The features of the first sample of (m, d) or (n, d, s); zeros if there is none."""

    def contiguous(self, x: Array) -> Array:
        """``x`` with its entries in row-major order in memory, if the library has strides."""

    def sum_rows(self, x: Array) -> Array: ...

    def product(self, a: Array, b: Array) -> Array:
        """``a b``. A compiler that can fuse what follows leaves half-precision sums in float32."""

    def gram(self, a: Array, b: Array) -> Array:
        """``aᵀ b``, in float32 if the operands are in half precision."""

    def gram_of_rows(self, a: Array, b: Array) -> Array:
        """``a bᵀ``, likewise."""

    def affine(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        """The sum of the products of ``terms``, plus ``bias``."""


class Framework(Protocol):
    """What a framework does around the arithmetic: gradients, compiling, caches and replicas."""

    @property
    def custom_gradients(self) -> bool:
        """Whether `with_gradient` can attach a rule. Some graphs and modes cannot use one."""

    def with_gradient(
        self,
        forward: Callable[[T], Array],
        backward: Callable[[Array, T], tuple[Array, ...]],
        primals: tuple[Array, ...],
        saved: T,
    ) -> Array:
        """``forward(saved)``, whose gradients for ``primals`` are ``backward(upstream, saved)``.

        ``saved`` is a nest of tuples of arrays, and is all that is kept for the backward pass.
        A framework gets second derivatives by differentiating ``backward``, so ``saved`` must
        itself have been computed from ``primals`` by differentiable steps. Without
        `custom_gradients`, it differentiates ``forward`` instead.
        """

    @property
    def differentiates(self) -> bool:
        """Whether the library has automatic differentiation, which `pull_back` needs."""

    def pull_back(self, function: Callable[[Array], Array], x: Array, upstream: Array) -> Array:
        """The gradient of ``sum(upstream * function(x))``, which can itself be differentiated."""

    def stop_gradient(self, x: Array) -> Array:
        """``x``, hidden from automatic differentiation."""

    def always_reached(self, x: Array) -> Array:
        """``x``, but its backward pass runs even if no gradient arrives.

        A replica with an empty batch must not skip the exchanges that the others wait in.
        """

    def watcher(self, arrays: Any) -> Watcher:
        """What observes the operations on a nest of arrays, and so would miss a kernel's.

        "autograd" records them for a backward pass. A "tracer" is anything else, such as an export
        or ``vmap``, and is also the answer where the library cannot tell.
        """

    def run_step(
        self, function: Callable[..., tuple[Any, T]], x: Array, *others: Any
    ) -> tuple[Any, T]:
        """Call ``function(x, *others)`` with the framework's strict modes switched off.

        Only JAX has such modes: explicit sharding, and refusing to broadcast. The function returns
        an array that is sharded as ``x`` is, or None, and a nest that every device gets whole.
        """

    def run_compiled(self, function: Callable[..., T], *arguments: Any) -> T:
        """``function(self, *arguments)``, as one program where many small steps are costly.

        An argument is a stack of matrices, a nest of tuples of arrays, or a hashable setting.
        """

    def is_concrete(self, x: Array) -> bool:
        """Whether the values of ``x`` can be read now, as they cannot while tracing."""

    def to_numpy(self, x: Array) -> NDArray[Any]:
        """The values of ``x`` in main memory, which they may share with it."""

    def is_plain(self, x: Array) -> bool:
        """Whether ``x`` is known to have values that nothing traces, records or differentiates."""

    def recognizer(self, x: Array) -> Callable[[Array], bool]:
        """Return a function that tells whether an array still equals today's ``x``.

        Caches use it to notice changed statistics. Both arrays must pass `is_plain`.
        """


class Namespace(Arithmetic, Activations, Framework, Protocol):
    """All that a framework must offer to run the step. `DefaultNamespace` has a start for it."""


class Linalg(Protocol):
    def inv(self, x: Array, /) -> Array: ...
    def qr(self, x: Array, /) -> tuple[Array, Array]: ...
    def svdvals(self, x: Array, /) -> Array: ...
    def vector_norm(self, x: Array, /, *, axis: Axes = None) -> Array: ...


class FullNamespace(Namespace, Protocol):
    """What the public functions also use. Libraries that follow the standard have all of it."""

    @property
    def linalg(self) -> Linalg: ...

    def eigvalsh(self, matrices: Array) -> Array: ...
    def any(self, x: Array, /) -> Array: ...
    def argsort(self, x: Array, /) -> Array: ...
    def asarray(self, value: Any, /) -> Array: ...
    def isdtype(self, dtype: Any, kind: str | tuple[str, ...], /) -> bool: ...
    def log(self, x: Array, /) -> Array: ...
    def mean(self, x: Array, /, *, axis: Axes = None) -> Array: ...
    def nonzero(self, x: Array, /) -> tuple[Array, ...]: ...
    def var(self, x: Array, /, *, correction: float = 0) -> Array: ...
    def zeros_like(self, x: Array, /) -> Array: ...

    def default_float(self) -> Any:
        """The floating-point dtype that the library gives a number on this device."""

    def rows(self, x: Array, indices: NDArray[Any]) -> Array:
        """The entries of the first axis at ``indices``."""

    def from_numpy(self, x: NDArray[Any], like: Array) -> Array:
        """A read-only NumPy array as a constant to go with ``like``."""
