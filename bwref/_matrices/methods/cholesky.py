"""Cholesky whitening: ``G = L⁻¹``, where ``Σ = L Lᵀ`` and L is lower triangular."""

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods.base import Method


def forward(xp: Namespace, covariance: Array, iterations: int) -> tuple[Array, Array]:
    whitening = xp.inverse_cholesky(xp.widen(covariance))
    return whitening, whitening


def backward(xp: Namespace, d_whitening: Array, whitening: Array) -> Array:
    """``dΣ = −Gᵀ Φ(dG Gᵀ) G``, where Φ keeps the lower triangle and halves the diagonal."""
    transposed = xp.matrix_transpose(whitening)
    inner = xp.multi_dot(xp.cast(d_whitening, whitening.dtype), transposed)
    halved = xp.diagonal_matrix(0.5 * xp.diagonal(inner)) - xp.tril(inner)
    return xp.multi_dot(transposed, halved, whitening)


METHOD = Method(forward, backward)
