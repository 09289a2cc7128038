"""The ``xp`` that a user's own method computes with.

It is a small part of the array API, and the same on every library. So what passes the checks on
NumPy also runs on TensorFlow, which lacks that API.
"""

import math
import numbers
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods import pca
from bwref._matrices.methods.eigen import WHITENING_FLOOR


def user_namespace(xp: Any, covariance: Array, *, separates_ties: bool) -> Any:
    """The namespace for ``covariance``. `_separated` says why ties may need separating.

    Each function has a signature of its own, so that no argument works on only some libraries.
    """

    def array(x: Any) -> Any:
        # TensorFlow would make a float32 of a Python number, and PyTorch refuses one.
        is_number = isinstance(x, numbers.Real | np.ndarray)
        return xp.array_like(x, covariance) if is_number else x

    def where(condition: Array, a: Any, b: Any, /) -> Any:
        return xp.where(condition, array(a), array(b))

    def entrywise(name: str) -> Callable[..., Any]:
        return lambda x, /: getattr(xp, name)(array(x))

    def over_axes(name: str) -> Callable[..., Any]:
        return lambda x, /, axis=None, *, keepdims=False: getattr(xp, name)(
            x, axis=axis, keepdims=keepdims
        )

    def tril(matrices: Array, /, k: int = 0) -> Any:
        rows, columns = matrices.shape[-2:]
        return where(array(np.tri(rows, columns, k)) > 0, matrices, 0.0)

    def cholesky(matrices: Array, /, *, upper: bool = False) -> Any:
        lower = xp.linalg.cholesky(matrices)
        return xp.matrix_transpose(lower) if upper else lower

    return SimpleNamespace(
        **{name: entrywise(name) for name in ("abs", "exp", "log", "sqrt")},
        **{name: over_axes(name) for name in ("max", "min", "sum")},
        eye=lambda size, /, dtype=None: xp.identity(size, covariance),
        matmul=xp.multi_dot,
        matrix_transpose=lambda matrices, /: xp.matrix_transpose(matrices),
        maximum=lambda a, b, /: where(array(a) < array(b), b, a),
        minimum=lambda a, b, /: where(array(a) > array(b), b, a),
        tril=tril,
        where=where,
        linalg=SimpleNamespace(
            cholesky=cholesky,
            diagonal=lambda matrices, /: xp.diagonal(matrices),
            eigh=lambda matrices, /: _eigh(xp, matrices, separates_ties),
            inv=lambda matrices, /: xp.linalg.inv(matrices),
            trace=lambda matrices, /: xp.sum(xp.diagonal(matrices), axis=-1),
        ),
    )


def _eigh(xp: Namespace, matrices: Array, separates_ties: bool) -> tuple[Array, Array]:
    """Ascending eigenvalues and their eigenvectors, with PCA's rules for their derivatives."""
    values, vectors = xp.eigh(xp.stop_gradient(matrices))
    # What is only the solver's rounding error must not reach a square root as a negative number.
    floor = WHITENING_FLOOR * xp.epsilon(values) * xp.max(xp.abs(values), axis=-1, keepdims=True)
    values = xp.where(xp.abs(values) > floor, values, floor)
    if separates_ties:
        values = _separated(xp, values)
    distinct = xp.abs(values[..., :, None] - values[..., None, :]) > 0
    return pca.eigenpairs(xp, pca.Spectrum(matrices, values, vectors, distinct))


def _separated(xp: Namespace, values: Array) -> Array:
    """Ascending eigenvalues, each raised if need be to lie a little above the one before.

    The derivative of ``D f(Λ) Dᵀ`` holds ``(f(λᵢ) − f(λⱼ)) / (λᵢ − λⱼ)``, which is 0 / 0 at a
    tie, as between two dead features. A small gap turns that into a finite difference of f.
    """
    gap = max(1e-6, 1024 * xp.epsilon(values))
    lower = xp.tril(1 + 0 * xp.identity(values.shape[-1], values))
    places = xp.sum(lower, axis=-1)
    earlier = values[..., None, :]
    raised = earlier + (places[:, None] - places[None, :]) * gap * xp.abs(earlier)
    return xp.max(xp.where(lower > 0, raised, -math.inf), axis=-1)
