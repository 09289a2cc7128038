"""Standardization, as in batch normalization: ``G = diag(Σ)^(-1/2)``."""

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods.base import Method


def forward(xp: Namespace, covariance: Array, iterations: int) -> tuple[Array, Array]:
    gains = 1 / xp.sqrt(xp.diagonal(covariance))
    return xp.diagonal_matrix(gains), gains


def backward(xp: Namespace, d_whitening: Array, gains: Array) -> Array:
    """``dΣ = −½ diag(dG) G³``."""
    # Factor by factor, since the cube alone can leave float32's range.
    return xp.diagonal_matrix(-0.5 * xp.diagonal(d_whitening) * gains * gains * gains)


METHOD = Method(forward, backward, needs_definite=lambda iterations: False, diagonal=True)
