"""What is added to the diagonal of a covariance, so that rounding cannot make it indefinite."""

import math

from bwref._arrays.namespaces import Array, Namespace

_MIN_ROUNDINGS = 16
"""Summing over the samples costs a few roundings however small the group is."""

_TF32_RIDGE = 2.0**-16
"""The least relative ridge under TF32, which rounds operands by up to δ = 2⁻¹⁰.

Σ is then the covariance of the rounded samples, summed in float32, so it stays definite. What
the ridge must bound is the noise from rounding G, whose variance is at most δ² / this = 1/16.
"""

_RESCUE = 1024
"""How many times the relative ridge is added to a group that is indefinite despite it."""

_SQUARINGS = 48
"""So many tell an eigenvalue of 1 + 1e-13 from 1, and float64 can tell little more."""


def relative_ridge(xp: Namespace, covariance: Array, *, tf32: bool = False) -> float:
    """The share of each variance that covers the rounding errors in a group's covariance."""
    size: int = covariance.shape[-1]
    share = max(size, _MIN_ROUNDINGS) * xp.epsilon(covariance)
    if tf32 and size > 1 and covariance.dtype == xp.float32:
        return max(share, _TF32_RIDGE)
    return share


def add_ridge(
    xp: Namespace, covariance: Array, diagonal: Array, epsilon: float
) -> tuple[Array, Array]:
    """Σ = S + the larger of ε and the relative ridge, and each entry's derivative dΣᵢⱼ / dSᵢⱼ.

    ``diagonal`` is 1 where the ridge goes, and 0 elsewhere.
    """
    # With ε = 0 a dead feature would have no ridge at all.
    epsilon = max(epsilon, math.sqrt(xp.finfo(covariance.dtype).smallest_normal))
    share = relative_ridge(xp, covariance, tf32=xp.tf32)
    relative = share * covariance
    uses_relative = relative > epsilon
    ridged = covariance + diagonal * xp.where(uses_relative, relative, epsilon)
    return ridged, 1 + share * diagonal * xp.cast(uses_relative, covariance.dtype)


def rescue(xp: Namespace, covariance: Array, by_products: bool) -> tuple[Array, Array]:
    """Finite covariances made definite, and the factor by which each entry grew."""
    # Over many samples of few distinct values, rounding errors add up instead of cancelling.
    share, identity = relative_ridge(xp, covariance), xp.identity(covariance.shape[-1], covariance)
    trial = xp.widen(xp.stop_gradient(covariance) * (1 - 0.5 * share * identity))
    is_definite = _is_definite_by_products(xp, trial) if by_products else xp.is_definite(trial)
    failed = xp.cast(~is_definite[..., None, None], covariance.dtype)
    boost = 1 + _RESCUE * share * failed * identity
    return covariance * boost, boost


def _is_definite_by_products(xp: Namespace, matrices: Array) -> Array:
    """With R the correlations of g features, the powers of ``I − R / g`` grow only if R is not."""
    size, gains = matrices.shape[-1], 1 / xp.sqrt(xp.diagonal(matrices))
    power = (
        xp.identity(size, matrices) - matrices * gains[..., :, None] * gains[..., None, :] / size
    )
    for _ in range(_SQUARINGS):
        power = xp.multi_dot(power, power)
    is_bounded: Array = xp.sum(xp.diagonal(power), axis=-1) < size  # An overflow fails too.
    return is_bounded


def is_not_covariance(xp: Namespace, matrices: Array) -> Array:
    """Which finite matrices are asymmetric or indefinite by more than `rescue` can mend."""
    finite = xp.all(xp.isfinite(matrices), axis=(-2, -1))
    positive = xp.all(xp.diagonal(matrices) > 0, axis=-1)
    identity = xp.identity(matrices.shape[-1], matrices)
    matrices = xp.where((finite & positive)[..., None, None], xp.stop_gradient(matrices), identity)
    slack = 0.5 * _RESCUE * relative_ridge(xp, matrices)
    scale = xp.sqrt(xp.diagonal(matrices))
    skew = xp.abs(matrices - xp.matrix_transpose(matrices))
    # Symmetry is judged in float32, which many float64 covariances have passed through.
    symmetric = xp.all(skew <= 1e-4 * scale[..., :, None] * scale[..., None, :], axis=(-2, -1))
    definite = xp.is_definite(xp.widen(matrices * (1 + slack * identity)))
    return finite & ~(positive & symmetric & definite)
