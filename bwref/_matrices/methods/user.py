"""A user's own functions as a `Method`, and the ``xp`` that they compute with.

That is a small part of the array API, and the same on every library. So what passes the trial on
NumPy also runs on TensorFlow, which lacks that API.
"""

import math
import numbers
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods import pca
from bwref._matrices.methods.base import Method
from bwref._matrices.methods.eigen import WHITENING_FLOOR

Function = Callable[..., Any]


class _Saved(NamedTuple):
    covariance: Array
    whitening: Array


def from_functions(whitening: Function, backward: Function | None) -> Method:
    """The method for the arguments of `register_method`."""
    if backward is None:
        rule = partial(_by_autodiff, whitening)
    else:
        rule = partial(_by_given_backward, backward)
    return Method(partial(_forward, whitening, rule), rule, needs_autodiff=backward is None)


def _forward(
    whitening: Function, rule: Function, xp: Namespace, covariance: Array, iterations: int
) -> tuple[Array, _Saved]:
    covariance = xp.widen(covariance)
    # Where no rule can be attached, the framework differentiates this very call.
    matrices = _call("whitening", whitening, xp, covariance, separates_ties=not xp.custom_gradients)
    saved = _Saved(covariance, matrices)
    return _with_rule(rule, xp, saved), saved


def _with_rule(rule: Function, xp: Namespace, saved: _Saved) -> Array:
    """G as a function of Σ, whose derivative is ``rule``. Second derivatives come through here."""
    # `+ 0` makes a new array: frameworks differ on a custom gradient that returns its input.
    return xp.with_gradient(
        lambda saved: saved.whitening + 0,
        lambda d_whitening, saved: (rule(xp, d_whitening, saved),),
        (saved.covariance,),
        saved,
    )


# Each rule needs an operation that no fused kernel has before it calls the user's code. So the
# recorder of kernels gives up in time, and that code only ever sees real arrays.


def _by_given_backward(
    backward: Function, xp: Namespace, d_whitening: Array, saved: _Saved
) -> Array:
    whitening = _with_rule(partial(_by_given_backward, backward), xp, saved)
    d_whitening = xp.cast(d_whitening, whitening.dtype)
    return _call("backward", backward, xp, saved.covariance, whitening, d_whitening)


def _by_autodiff(whitening: Function, xp: Namespace, d_whitening: Array, saved: _Saved) -> Array:
    """Run the small function again under the framework's eye, so that the passes can stay fused."""
    d_whitening = xp.cast(d_whitening, saved.whitening.dtype)
    return xp.pull_back(partial(_call, "whitening", whitening, xp), saved.covariance, d_whitening)


def _call(
    name: str, function: Function, xp: Namespace, *matrices: Array, separates_ties: bool = True
) -> Array:
    """Run one of the user's functions on Σ and any further matrices, and check its result."""
    covariance = matrices[0]
    own_xp = user_namespace(xp, covariance, separates_ties=separates_ties)
    # Copies, since a line such as `covariance /= trace` would change the moving statistics.
    result: Array = function(own_xp, *(each + 0 for each in matrices))
    shape, dtype = getattr(result, "shape", None), getattr(result, "dtype", None)
    if shape is None or tuple(shape) != tuple(covariance.shape) or dtype != covariance.dtype:
        received = type(result).__name__ if shape is None else f"{tuple(shape)} and {dtype}"
        raise ValueError(
            f"`{name}` must return an array of the covariance's shape and dtype, here "
            f"{tuple(covariance.shape)} and {covariance.dtype}. Received: {received}"
        )
    return result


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
        matmul=lambda *matrices: xp.multi_dot(*map(array, matrices)),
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
