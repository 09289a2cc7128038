"""PCA whitening: ``G = Λ^(-1/2) Dᵀ``.

Eigenvalues descend, and each eigenvector's entry of largest magnitude is positive.

Where eigenvalues are tied their eigenvectors are arbitrary, and G has no derivative. The
backward pass then holds those eigenvectors still relative to each other, which keeps it finite.
"""

from typing import NamedTuple

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods.base import Method
from bwref._matrices.methods.eigen import WHITENING_FLOOR, change_in_basis, decompose, orient

_TIE = 16
"""Eigenvalues that differ by at most this many roundings of the input count as tied."""


class Spectrum(NamedTuple):
    covariance: Array
    values: Array
    vectors: Array
    distinct: Array  # (..., g, g), true where λᵢ and λⱼ are not tied


def forward(xp: Namespace, covariance: Array, iterations: int) -> tuple[Array, Spectrum]:
    tolerance = _TIE * xp.epsilon(covariance)
    covariance = xp.widen(covariance)
    values, vectors = decompose(xp, covariance, WHITENING_FLOOR)
    rows, columns = values[..., :, None], values[..., None, :]
    distinct = xp.abs(rows - columns) > 0.5 * tolerance * (rows + columns)
    spectrum = Spectrum(covariance, values, orient(xp, vectors), distinct)

    values, vectors = eigenpairs(xp, spectrum)
    return xp.matrix_transpose(vectors) / xp.sqrt(values)[..., None], spectrum


def backward(xp: Namespace, d_whitening: Array, spectrum: Spectrum) -> Array:
    """Through ``dD = dGᵀ Λ^(-1/2)`` and ``dλᵢ = −½ (Dᵀ dD)ᵢᵢ / λᵢ``."""
    values, vectors = eigenpairs(xp, spectrum)
    d_whitening = xp.cast(d_whitening, vectors.dtype)
    d_vectors = xp.matrix_transpose(d_whitening / xp.sqrt(values)[..., None])
    d_values = -0.5 * xp.sum(d_vectors * vectors, axis=-2) / values
    return _pull_back_values(xp, d_values, spectrum) + _pull_back_vectors(xp, d_vectors, spectrum)


def eigenpairs(xp: Namespace, spectrum: Spectrum) -> tuple[Array, Array]:
    """Λ and D as functions of Σ, under the rule for ties."""
    if not xp.custom_gradients:
        return _series(xp, spectrum)
    # `+ 0` makes a new array: frameworks differ on a custom gradient that returns its input.
    values = xp.with_gradient(
        lambda saved: saved.values + 0,
        lambda d_values, saved: (_pull_back_values(xp, d_values, saved),),
        (spectrum.covariance,),
        spectrum,
    )
    vectors = xp.with_gradient(
        lambda saved: saved.vectors + 0,
        lambda d_vectors, saved: (_pull_back_vectors(xp, d_vectors, saved),),
        (spectrum.covariance,),
        spectrum,
    )
    return values, vectors


def _series(xp: Namespace, spectrum: Spectrum) -> tuple[Array, Array]:
    """Λ and D to the second order, by Rayleigh and Schrödinger's perturbation series."""
    covariance, values, vectors, _ = spectrum
    change = change_in_basis(xp, covariance, vectors)
    first = _over_gaps(xp, change, values, spectrum)
    coupled = change + xp.multi_dot(change, first)
    turns = _over_gaps(xp, coupled - first * xp.diagonal(change)[..., None, :], values, spectrum)
    lengths = xp.diagonal_matrix(1 - 0.5 * xp.sum(first * first, axis=-2))
    return values + xp.diagonal(coupled), xp.multi_dot(vectors, lengths + turns)


def _over_gaps(xp: Namespace, matrix: Array, values: Array, spectrum: Spectrum) -> Array:
    """``F ∘ matrix``, with ``Fᵢⱼ = 1 / (λⱼ − λᵢ)``, or 0 at a tie."""
    gaps = xp.where(spectrum.distinct, values[..., None, :] - values[..., :, None], 1.0)
    return xp.where(spectrum.distinct, matrix / gaps, 0.0)


def _pull_back_values(xp: Namespace, d_values: Array, spectrum: Spectrum) -> Array:
    """``dΣ = D diag(dλ) Dᵀ``."""
    _, vectors = eigenpairs(xp, spectrum)
    return xp.multi_dot(vectors * d_values[..., None, :], xp.matrix_transpose(vectors))


def _pull_back_vectors(xp: Namespace, d_vectors: Array, spectrum: Spectrum) -> Array:
    """``dΣ = D (F ∘ Dᵀ dD) Dᵀ``."""
    values, vectors = eigenpairs(xp, spectrum)
    transposed = xp.matrix_transpose(vectors)
    turns = _over_gaps(xp, xp.multi_dot(transposed, d_vectors), values, spectrum)
    return xp.multi_dot(vectors, turns, transposed)


METHOD = Method(forward, backward)
