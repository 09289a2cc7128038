"""ZCA whitening: ``G = Σ^(-1/2) = D Λ^(-1/2) Dᵀ``.

With ``s = √λ``, the backward pass is ``dΣ = D (K ∘ Dᵀ dG D) Dᵀ``, where
``Kᵢⱼ = −1 / (sᵢ sⱼ (sᵢ + sⱼ))``. It has no ``1 / (λᵢ − λⱼ)``, so tied eigenvalues are harmless.

The file has three parts: those two formulas, what makes higher derivatives as safe, and a form for
devices whose eigensolver is slow.
"""

from typing import NamedTuple

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods import itn
from bwref._matrices.methods.base import Method
from bwref._matrices.methods.eigen import WHITENING_FLOOR, change_in_basis, decompose


class _Spectrum(NamedTuple):
    covariance: Array
    basis: Array  # D
    gains: Array  # 1 / s


def _by_eigenvalues(xp: Namespace, covariance: Array) -> tuple[Array, _Spectrum]:
    """``G = D R Dᵀ``, with ``R = Λ^(-1/2)``."""
    values, basis = decompose(xp, covariance, WHITENING_FLOOR)
    spectrum = _Spectrum(covariance, basis, 1 / xp.sqrt(values))
    return xp.multi_dot(basis, _inverse_root(xp, spectrum), xp.matrix_transpose(basis)), spectrum


def _by_eigenvalues_backward(xp: Namespace, d_whitening: Array, spectrum: _Spectrum) -> Array:
    """``dR = Dᵀ dG D``, and from there to dΣ."""
    basis = spectrum.basis
    d_root = xp.multi_dot(xp.matrix_transpose(basis), xp.cast(d_whitening, basis.dtype), basis)
    return _pull_back_root(xp, d_root, spectrum)


# For higher derivatives, the basis D is held constant and all change is carried by R = Dᵀ G D.
# R is diagonal at the point itself, but its derivative is a full matrix.


def _inverse_root(xp: Namespace, spectrum: _Spectrum) -> Array:
    """R as a function of Σ."""
    if not xp.custom_gradients:
        return _series(xp, spectrum)
    return xp.with_gradient(
        lambda saved: xp.diagonal_matrix(saved.gains),
        lambda d_root, saved: (_pull_back_root(xp, d_root, saved),),
        (spectrum.covariance,),
        spectrum,
    )


def _series(xp: Namespace, spectrum: _Spectrum) -> Array:
    """R to the second order: ``√(s² + δ) = s + E`` by two Sylvester steps, then ``(s + E)⁻¹``."""
    change, gains = change_in_basis(xp, spectrum.covariance, spectrum.basis), spectrum.gains
    sums = 1 / gains[..., :, None] + 1 / gains[..., None, :]
    first = change / sums
    scaled = gains[..., :, None] * (change - xp.multi_dot(first, first)) / sums
    inverse = xp.identity(gains.shape[-1], gains) - scaled + xp.multi_dot(scaled, scaled)
    return inverse * gains[..., None, :]


def _pull_back_root(xp: Namespace, d_root: Array, spectrum: _Spectrum) -> Array:
    """``R² = Dᵀ Σ⁻¹ D`` gives ``dΣ = −D R² X R² Dᵀ``, where ``R X + X R = dR``."""
    root = _inverse_root(xp, spectrum)
    solution = _solve_sylvester(xp, root, d_root, spectrum.gains)
    side = xp.multi_dot(spectrum.basis, root, root)
    return -xp.multi_dot(side, solution, xp.matrix_transpose(side))


def _solve_sylvester(xp: Namespace, root: Array, right: Array, gains: Array) -> Array:
    """The X with ``R X + X R = right``. Its derivative is the same solve again."""

    def solve(saved: tuple[Array, Array, Array]) -> Array:
        _, right, gains = saved
        return right / (gains[..., :, None] + gains[..., None, :])

    def pull_back(d_solution: Array, saved: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        root, right, gains = saved
        transposed = xp.matrix_transpose(_solve_sylvester(xp, root, right, gains))
        d_right = _solve_sylvester(xp, root, d_solution, gains)
        return -xp.multi_dot(d_right, transposed) - xp.multi_dot(transposed, d_right), d_right

    return xp.with_gradient(solve, pull_back, (root, right), (root, right, gains))


# Where the eigensolver is slow, G comes from ItN's products, with enough steps to resolve the same
# eigenvalues in float64.

_ROUNDING = 2.0**-52
_STRETCHES = itn.stretches_to_converge(WHITENING_FLOOR * _ROUNDING, 4 * _ROUNDING)


def forward(
    xp: Namespace, covariance: Array, iterations: int
) -> tuple[Array, _Spectrum | itn.Iterated]:
    covariance = xp.widen(covariance)
    if not xp.avoids_eigh(covariance.shape[-1]):
        return _by_eigenvalues(xp, covariance)
    # The products' rounding must not turn an eigenvalue negative, where it would diverge.
    ridge = WHITENING_FLOOR * _ROUNDING * xp.identity(covariance.shape[-1], covariance)
    iterated = itn.iterate(xp, covariance * (1 + ridge), _STRETCHES)
    return iterated.whitening, iterated


def backward(xp: Namespace, d_whitening: Array, saved: _Spectrum | itn.Iterated) -> Array:
    if isinstance(saved, _Spectrum):
        return _by_eigenvalues_backward(xp, d_whitening, saved)
    return itn.iterate_backward(xp, d_whitening, saved, _STRETCHES)


METHOD = Method(forward, backward, can_avoid_solvers=True)
