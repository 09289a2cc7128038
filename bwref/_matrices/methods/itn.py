"""Iterative normalization (ItN): T Newton steps towards ZCA, by products alone.

With ``N = Σ / tr Σ``, start from ``H = N / 2`` and ``Z = I``, and repeat ``R = 3/2 − H``,
``Z ← R Z``, ``H ← R H Rᵀ``. Then ``Z N Zᵀ`` tends to I, and ``G = Z / √tr Σ`` to ``Σ^(-1/2)``.

This is the coupled Newton–Schulz iteration. Its Z is the P of the paper's recurrence, which is in
`bwref.reference.itn`, but it does not amplify rounding errors as that does. For ZCA, a step may
first stretch Z by a factor α and H by α², which lifts small eigenvalues faster. ItN has α = 1.

The factors are symmetric and commute. Their order here, and the one transpose, are what XLA needs
the fewest kernels for on a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods.base import Method


class Steps(NamedTuple):
    trace: Array
    factors: tuple[Array, ...]  # each step's R
    products: tuple[Array, ...]  # of the R's before each step but the first


class Iterated(NamedTuple):
    normalized: Array
    whitening: Array
    steps: Steps


def iterate(xp: Namespace, covariance: Array, stretches: Sequence[float]) -> Iterated:
    """Take one step for each α in ``stretches``."""
    identity = xp.identity(covariance.shape[-1], covariance)
    trace = xp.sum(covariance * identity, axis=(-2, -1), keepdims=True)
    normalized, three_halves = covariance / trace, 1.5 * identity
    h = 0.5 * stretches[0] ** 2 * normalized
    z = r = three_halves - h
    factors, products = [r], []
    for stretch in stretches[1:]:
        h = _times(stretch**2, xp.multi_dot(r, h, xp.matrix_transpose(r)))
        r = three_halves - h
        factors.append(r)
        products.append(z)
        z = xp.multi_dot(r, z)
    whitening = z * (math.prod(stretches) / xp.sqrt(trace))
    return Iterated(normalized, whitening, Steps(trace, tuple(factors), tuple(products)))


def iterate_backward(
    xp: Namespace, d_whitening: Array, saved: Iterated, stretches: Sequence[float]
) -> Array:
    """dG -> dΣ."""
    normalized, whitening, trace = saved.normalized, saved.whitening, saved.steps.trace
    d_whitening = xp.cast(d_whitening, whitening.dtype)
    d_covariance = _steps_backward(xp, d_whitening, saved.steps, stretches)
    through_trace = 0.5 / trace * d_whitening * whitening + d_covariance * normalized
    d_trace = -xp.sum(through_trace, axis=(-2, -1), keepdims=True)
    return d_covariance + d_trace * xp.identity(normalized.shape[-1], normalized)


def _steps_backward(
    xp: Namespace, d_whitening: Array, steps: Steps, stretches: Sequence[float]
) -> Array:
    """The steps in reverse. All that was saved is symmetric, being a polynomial in N.

    The next R is ``α² (R³ − 3/2 R²)`` plus a constant. That takes a symmetric gradient A to the
    symmetric part of ``α² (2 A R + R A − 3 A) R``, which is two products since ``R A = (A R)ᵀ``.
    """
    trace, factors, products = steps
    d_z = xp.cast(d_whitening, trace.dtype) * (math.prod(stretches) / xp.sqrt(trace))
    d_r = xp.multi_dot(d_z, products[-1]) if products else d_z
    for k in reversed(range(len(products))):
        r, twice = factors[k], d_r + xp.matrix_transpose(d_r)
        right = xp.multi_dot(twice, r)
        inner = right + 0.5 * xp.matrix_transpose(right) - 1.5 * twice
        d_z = xp.multi_dot(factors[k + 1], d_z)
        d_r = xp.multi_dot(d_z, products[k - 1]) if k else d_z
        d_r = d_r + _times(stretches[k + 1] ** 2, xp.multi_dot(inner, r))
    return d_r * (-0.5 * stretches[0] ** 2 / trace)


def stretches_to_converge(smallest: float, tolerance: float) -> list[float]:
    """The α's that bring every eigenvalue of N from ``smallest`` up to 1 within ``tolerance`` of 1.

    A step takes ``x = √λ`` to ``α x (3 − α² x²) / 2``. For x between ℓ and 1, the best α gives both
    ends the same image. It is held back while ℓ is small, or it would crush the top to nothing.
    """
    low, stretches = math.sqrt(smallest), []
    while 1 - low > tolerance:
        aim = max(low, 0.1)
        stretches.append(math.sqrt(3 / (1 + aim + aim**2)))
        low *= stretches[-1] * (3 - (stretches[-1] * low) ** 2) / 2
    return stretches


def _times(factor: float, x: Array) -> Array:
    return x if factor == 1 else factor * x


def _amplifies_rounding(iterations: int) -> bool:
    # A step multiplies a small eigenvalue by 2.25, so eight leave float32's errors below 1e-3.
    return iterations > 8


def forward(xp: Namespace, covariance: Array, iterations: int) -> tuple[Array, Iterated]:
    widen = xp.widen if _amplifies_rounding(iterations) else xp.for_multi_dot
    saved = iterate(xp, widen(covariance), [1] * iterations)
    return saved.whitening, saved


def backward(xp: Namespace, d_whitening: Array, saved: Iterated) -> Array:
    return iterate_backward(xp, d_whitening, saved, [1] * len(saved.steps.factors))


def forward_at_fixed_trace(
    xp: Namespace, covariance: Array, iterations: int
) -> tuple[Array, Steps]:
    whitening, saved = forward(xp, covariance, iterations)
    return whitening, saved.steps


def backward_at_fixed_trace(xp: Namespace, d_whitening: Array, saved: Steps) -> Array:
    return _steps_backward(xp, d_whitening, saved, [1] * len(saved.factors))


METHOD = Method(forward, backward, needs_definite=_amplifies_rounding, can_avoid_solvers=True)
AT_FIXED_TRACE = replace(METHOD, forward=forward_at_fixed_trace, backward=backward_at_fixed_trace)
"""A cheaper form for matrices whose trace cannot change, as a correlation matrix's."""
