"""The namespace of any library that follows the array API standard."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import array_api_compat
import numpy as np
from numpy.typing import NDArray

from bwref._arrays.namespaces.protocols import Engine, Watcher
from bwref._arrays.nests import flatten

T = TypeVar("T")
Array = Any  # In here an array is its library's own, with whatever else that offers.


class DefaultNamespace:
    """A `FullNamespace` over an array API module. A framework overrides what it does better."""

    engine: Engine = "eager"
    accelerated = False
    compiling = False
    half_types: tuple[Any, ...] = ()
    tf32 = False
    custom_gradients = True
    differentiates = False

    def __init__(self, module: Any, device: Any = None) -> None:
        self._module = module
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def watcher(self, arrays: Any) -> Watcher:
        return "nothing" if isinstance(flatten(arrays)[0][0], np.ndarray) else "tracer"

    def run_step(
        self, function: Callable[..., tuple[Any, T]], x: Array, *others: Any
    ) -> tuple[Any, T]:
        return function(x, *others)

    # Making and reshaping arrays

    def shape(self, x: Array) -> tuple[Any, ...]:
        return tuple(x.shape)

    def with_shape(self, x: Array, shape: Sequence[int | None]) -> Array:
        return x

    def array_like(self, value: Any, like: Array) -> Array:
        return self._module.asarray(value, dtype=like.dtype, device=self._device)

    def identity(self, size: int, like: Array) -> Array:
        return self._module.eye(size, dtype=like.dtype, device=self._device)

    def pad_to(self, x: Array, shape: Sequence[int]) -> Array:
        for axis, length in enumerate(shape):
            if missing := length - x.shape[axis]:
                extent = (*x.shape[:axis], missing, *x.shape[axis + 1 :])
                zeros = self._module.zeros(extent, dtype=x.dtype, device=self._device)
                x = self.concat([x, zeros], axis=axis)
        return x

    def split(self, x: Array, lengths: Sequence[int]) -> list[Array]:
        parts, start = [], 0
        for length in lengths:
            parts.append(x[:, start : start + length, ...])
            start += length
        return parts

    def indices(self, values: Any) -> Array:
        kinds = self._module.__array_namespace_info__().default_dtypes(device=self._device)
        return self._module.asarray(values, dtype=kinds["indexing"], device=self._device)

    def counting(self, stop: Any) -> Array:
        return self._module.arange(stop, dtype=self.indices(0).dtype, device=self._device)

    def rows(self, x: Array, indices: NDArray[Any]) -> Array:
        return self.take(x, self.indices(indices), axis=0)

    def first_row(self, x: Array) -> Array:
        if 0 in x.shape:
            return self._module.zeros(x.shape[1], dtype=x.dtype, device=self._device)
        # The product makes a copy. A view would keep the whole batch alive until the backward pass.
        return 1 * (x[0, :] if x.ndim == 2 else x[0, :, 0])

    def contiguous(self, x: Array) -> Array:
        return np.require(x, requirements=("C", "A")) if isinstance(x, np.ndarray) else x

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.astype(x, dtype)

    def widen(self, x: Array) -> Array:
        dtypes = self._module.__array_namespace_info__().dtypes(device=self._device)
        return self.cast(x, dtypes.get("float64", x.dtype))

    def default_float(self) -> Any:
        kinds = self._module.__array_namespace_info__().default_dtypes(device=self._device)
        return kinds["real floating"]

    def epsilon(self, x: Array) -> float:
        return float(self.finfo(x.dtype).eps)

    def is_concrete(self, x: Array) -> bool:
        return not array_api_compat.is_lazy_array(x)

    def is_plain(self, x: Array) -> bool:
        return False

    def recognizer(self, x: Array) -> Callable[[Array], bool]:
        return lambda other: False

    def from_numpy(self, x: Array, like: Array) -> Array:
        return self.array_like(x, like)

    def to_numpy(self, x: Array) -> Array:
        if array_api_compat.is_numpy_array(x):
            return np.asarray(x)
        # DLPack shares memory, which NumPy cannot do with a GPU's.
        return x.get() if array_api_compat.is_cupy_array(x) else np.from_dlpack(x)

    # Products with the activations, which may use the device's reduced precision

    def without_tf32(self: T) -> T:
        return self

    def sum_rows(self, x: Array) -> Array:
        return self.sum(x, axis=-2)

    def product(self, a: Array, b: Array) -> Array:
        return self.matmul(a, b)

    def gram(self, a: Array, b: Array) -> Array:
        a, b = self._summable(a, b)
        return self.product(self.matrix_transpose(a), b)

    def gram_of_rows(self, a: Array, b: Array) -> Array:
        a, b = self._summable(a, b)
        return self.product(a, self.matrix_transpose(b))

    def _summable(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Operands whose product is not rounded to half precision."""
        if a.dtype not in self.half_types:
            return a, b
        wide = self.cast(a, self.float32)
        return wide, wide if b is a else self.cast(b, self.float32)

    def affine(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        total = self.product(*terms[0])
        for term in terms[1:]:
            total += self.product(*term)
        if bias is not None:
            total += bias
        return total

    # The small matrices

    def multi_dot(self, *matrices: Array) -> Array:
        return self.cast(reduce(self.matmul, map(self.for_multi_dot, matrices)), matrices[0].dtype)

    def for_multi_dot(self, matrices: Array) -> Array:
        return self.widen(matrices) if self.tf32 else matrices

    def run_compiled(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self, *arguments)

    def diagonal(self, matrices: Array) -> Array:
        return self.linalg.diagonal(matrices)

    def diagonal_matrix(self, diagonals: Array) -> Array:
        return diagonals[..., None] * self.identity(diagonals.shape[-1], diagonals)

    def avoids_eigh(self, size: int) -> bool:
        return False

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        values, vectors = self.linalg.eigh(matrices)
        return values, vectors

    def eigvalsh(self, matrices: Array) -> Array:
        return self.linalg.eigvalsh(matrices)

    def inverse_cholesky(self, matrices: Array) -> Array:
        # Inverting the upper factor never pivots, so the result is exactly triangular.
        upper = self.matrix_transpose(self.linalg.cholesky(matrices))
        return self.matrix_transpose(self.linalg.inv(upper))

    def is_definite(self, matrices: Array) -> Array:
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
        return x

    def always_reached(self, x: Array) -> Array:
        return x

    def with_gradient(
        self,
        forward: Callable[[Any], Array],
        backward: Callable[[Array, Any], tuple[Array, ...]],
        primals: tuple[Array, ...],
        saved: Any,
    ) -> Array:
        return forward(saved)

    def pull_back(self, function: Callable[[Array], Array], x: Array, upstream: Array) -> Array:
        raise NotImplementedError("This array library cannot differentiate")
