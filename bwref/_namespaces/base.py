"""The namespace that every kernel takes as ``xp``."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import array_api_compat
import numpy as np

Array = Any
"""An array of any supported library. They share no base class."""


class Namespace:
    """An array API module, plus the few operations that whitening needs beyond the standard.

    The defaults suit any conforming library. A framework overrides what it does better.
    """

    tf32 = False
    """Whether `product` and `gram` round float32 operands to TensorFloat-32's ten bits."""

    min_cut = 1
    """The fewest features that are worth cutting out of each row for a product of their own."""

    max_pieces = 1
    """Up to this many slabs of features are multiplied one by one rather than as a stack."""

    def __init__(self, module: Any, device: Any = None) -> None:
        self._module = module
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    # Making and reshaping arrays

    def shape(self, x: Array) -> tuple[Any, ...]:
        """The shape, with a scalar array wherever a length is known only at run time."""
        return tuple(x.shape)

    def scalar(self, value: Any, like: Array) -> Array:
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

    def split(self, x: Array, lengths: Sequence[int]) -> list[Array]:
        """Cut the second axis into consecutive parts."""
        parts, start = [], 0
        for length in lengths:
            parts.append(x[:, start : start + length, ...])
            start += length
        return parts

    def rows(self, x: Array, indices: Any) -> Array:
        """The entries of the first axis at NumPy ``indices``."""
        return self.take(x, self._module.asarray(indices, device=self._device), axis=0)

    def first_row(self, x: Array) -> Array:
        """The features of the first sample of (m, d) or (n, d, s); zeros if there is none."""
        if 0 in x.shape:
            return self._module.zeros(x.shape[1], dtype=x.dtype, device=self._device)
        return x[0, :] if x.ndim == 2 else x[0, :, 0]

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.astype(x, dtype)

    def widen(self, x: Array) -> Array:
        """``x`` in float64 where the device has it, and otherwise unchanged."""
        dtypes = self._module.__array_namespace_info__().dtypes(device=self._device)
        return self.cast(x, dtypes.get("float64", x.dtype))

    def epsilon(self, x: Array) -> float:
        """The machine epsilon of the dtype of ``x``."""
        return float(self.finfo(x.dtype).eps)

    def is_concrete(self, x: Array) -> bool:
        """Whether the values of ``x`` can be read now, as they cannot while tracing."""
        return not array_api_compat.is_lazy_array(x)

    def from_numpy(self, x: Array, like: Array) -> Array:
        """A read-only NumPy array as a constant to go with ``like``."""
        return self.scalar(x, like)

    def to_numpy(self, x: Array) -> Array:
        """The values of ``x`` in main memory, which they may share with it."""
        if array_api_compat.is_numpy_array(x):
            return np.asarray(x)
        return np.from_dlpack(x)

    # Products with the activations, which may use the device's reduced precision

    def sum_rows(self, x: Array) -> Array:
        return self.sum(x, axis=-2)

    def product(self, a: Array, b: Array) -> Array:
        return self.matmul(a, b)

    def gram(self, a: Array, b: Array) -> Array:
        """``aᵀ b``."""
        return self.product(self.matrix_transpose(a), b)

    def gram_of_rows(self, a: Array, b: Array) -> Array:
        """``a bᵀ``."""
        return self.product(a, self.matrix_transpose(b))

    def affine(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        """The sum of the products of ``terms``, plus ``bias``."""
        total = self.product(*terms[0])
        for term in terms[1:]:
            total += self.product(*term)
        if bias is not None:
            total += bias
        return total

    # The small matrices

    def chain(self, *matrices: Array) -> Array:
        """The product of the matrices, always in full precision."""
        if self.tf32:
            return self.cast(reduce(self.matmul, map(self.widen, matrices)), matrices[0].dtype)
        return reduce(self.matmul, matrices)

    def run_whole(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """``kernel(self, *arguments)``, as one program where many small steps are costly.

        An argument is a stack of matrices, a nest of tuples of arrays, or a hashable setting.
        """
        return kernel(self, *arguments)

    def diagonal(self, matrices: Array) -> Array:
        return self.linalg.diagonal(matrices)

    def diagonal_matrix(self, diagonals: Array) -> Array:
        return diagonals[..., None] * self.identity(diagonals.shape[-1], diagonals)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues, and eigenvectors as columns."""
        values, vectors = self.linalg.eigh(matrices)
        return values, vectors

    def inverse_cholesky(self, matrices: Array) -> Array:
        """The inverse of the lower Cholesky factor."""
        # Inverting the upper factor never pivots, so the result is exactly triangular.
        upper = self.matrix_transpose(self.linalg.cholesky(matrices))
        return self.matrix_transpose(self.linalg.inv(upper))

    def is_definite(self, matrices: Array) -> Array:
        """Whether each symmetric matrix, whose diagonal is positive, is positive definite."""
        try:
            self.linalg.cholesky(matrices)
        except ValueError:
            # NumPy raises for the whole stack; eigenvalues tell which of it failed.
            scale = self.sqrt(self.diagonal(matrices))
            correlation = matrices / scale[..., :, None] / scale[..., None, :]
            return self.linalg.eigvalsh(correlation)[..., 0] > 0
        return self.ones(matrices.shape[:-2], dtype=self.bool, device=self._device)

    # Differentiation

    def constant(self, x: Array) -> Array:
        """``x``, hidden from automatic differentiation."""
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
        itself have been computed from ``primals`` by differentiable steps.
        """
        return forward(saved)
