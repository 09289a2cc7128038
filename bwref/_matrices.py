"""From a batch's covariances to its whitening matrices and back, safely for every method."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from bwref._groups import Groups
from bwref._methods import Method
from bwref._namespaces import Array, Namespace

_MIN_ROUNDINGS = 16
"""Summing over the samples costs a few roundings however small the group is."""

_TF32_EPSILON = 2.0**-16
"""What stands in for the machine epsilon under TF32, which rounds operands by up to δ = 2⁻¹⁰.

Σ is then the covariance of the rounded samples, summed in float32, so it stays definite. What
the ridge must bound is the noise from rounding G, whose variance is at most δ² / this = 1/16.
"""

_RESCUE = 1024
"""How many times the relative ridge is added to a group that is indefinite despite it."""


class Solution(NamedTuple):
    """One stack of equal-sized groups, solved."""

    covariance: Array  # Σ as the method saw it
    whitening: Array  # NaN for a group whose Σ is not finite
    boost: Array  # what the diagonal of Σ was multiplied by
    saved: Any


_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def _whole(kernel: _Kernel) -> _Kernel:
    """Leave it to the namespace how to run ``kernel``, which then takes no keywords."""
    return cast(_Kernel, wraps(kernel)(lambda xp, *arguments: xp.run_whole(kernel, *arguments)))


def relative_ridge(xp: Namespace, covariance: Array, *, tf32: bool = False) -> float:
    """The share of each variance that covers the rounding errors in a group's covariance."""
    size: int = covariance.shape[-1]
    share = max(size, _MIN_ROUNDINGS) * xp.epsilon(covariance)
    if tf32 and size > 1 and covariance.dtype == xp.float32:
        return max(share, size * _TF32_EPSILON)
    return share


def solve(xp: Namespace, method: Method, covariance: Array, iterations: int) -> Solution:
    """Run ``method`` on covariances that already hold their ridge. Never raises."""
    # What a decomposition does with NaN depends on the framework and mode, so it never sees one.
    finite = xp.all(xp.isfinite(covariance), axis=(-2, -1), keepdims=True)
    identity = xp.identity(covariance.shape[-1], covariance)
    covariance = xp.where(finite, covariance, identity)

    boost = xp.scalar(1.0, covariance)
    if method.needs_definite(iterations):
        # Over many samples of few distinct values, rounding errors add up instead of cancelling.
        share = relative_ridge(xp, covariance)
        trial = xp.widen(xp.constant(covariance) * (1 - 0.5 * share * identity))
        boost = xp.where(xp.is_definite(trial)[..., None], boost, 1 + _RESCUE * share)
        covariance = covariance + xp.diagonal_matrix((boost - 1) * xp.diagonal(covariance))

    whitening, saved = method.forward(xp, covariance, iterations)
    whitening = xp.where(finite, xp.cast(whitening, covariance.dtype), math.nan)
    return Solution(covariance, whitening, boost, saved)


@_whole
def solve_estimate(
    xp: Namespace, method: Method, groups: Groups, covariance: Array, iterations: int
) -> Array:
    """G for a padded stack of running covariances, with no second ridge."""
    parts = [solve(xp, method, part, iterations).whitening for part in groups.unpad(covariance)]
    return groups.pad(xp, parts)


@_whole
def forward(
    xp: Namespace, method: Method, groups: Groups, scatter: Array, epsilon: float, iterations: int
) -> tuple[Array, Array, Any]:
    """``xcᵀ xc / m`` -> (Σ, G, what `backward` needs), over a padded stack."""
    # With ε = 0 a dead feature would have no ridge at all.
    epsilon = max(epsilon, math.sqrt(xp.finfo(scatter.dtype).smallest_normal))
    solutions, saved = [], []
    for part in groups.unpad(scatter):
        share = relative_ridge(xp, part, tf32=xp.tf32)
        relative = share * xp.diagonal(part)
        uses_relative = relative > epsilon
        ridge = xp.diagonal_matrix(xp.where(uses_relative, relative, epsilon))
        solution = solve(xp, method, part + ridge, iterations)
        slope = solution.boost * (1 + share * xp.cast(uses_relative, part.dtype))  # dΣᵢᵢ / dSᵢᵢ
        solutions.append(solution)
        saved.append((solution.saved, slope - 1))
    covariance = groups.pad(xp, [solution.covariance for solution in solutions])
    whitening = groups.pad(xp, [solution.whitening for solution in solutions])
    return covariance, whitening, tuple(saved)


@_whole
def backward(
    xp: Namespace, method: Method, groups: Groups, d_whitening: Array, saved: Any
) -> Array:
    """dG -> ``dS + dSᵀ``, where ``S = xcᵀ xc / m``."""
    parts = []
    for part, (method_saved, ridge_slope) in zip(groups.unpad(d_whitening), saved, strict=True):
        gradient = method.backward(xp, part, method_saved)
        gradient = xp.cast(gradient + xp.matrix_transpose(gradient), part.dtype)
        parts.append(gradient + xp.diagonal_matrix(ridge_slope * xp.diagonal(gradient)))
    return groups.pad(xp, parts)


def is_not_covariance(xp: Namespace, matrices: Array) -> Array:
    """Which finite matrices are asymmetric or indefinite by more than `solve` can mend."""
    finite = xp.all(xp.isfinite(matrices), axis=(-2, -1))
    positive = xp.all(xp.diagonal(matrices) > 0, axis=-1)
    identity = xp.identity(matrices.shape[-1], matrices)
    matrices = xp.where((finite & positive)[..., None, None], xp.constant(matrices), identity)
    slack = 0.5 * _RESCUE * relative_ridge(xp, matrices)
    scale = xp.sqrt(xp.diagonal(matrices))
    skew = xp.abs(matrices - xp.matrix_transpose(matrices))
    # Symmetry is judged in float32, which many float64 covariances have passed through.
    symmetric = xp.all(skew <= 1e-4 * scale[..., :, None] * scale[..., None, :], axis=(-2, -1))
    definite = xp.is_definite(xp.widen(matrices * (1 + slack * identity)))
    return finite & ~(positive & symmetric & definite)
