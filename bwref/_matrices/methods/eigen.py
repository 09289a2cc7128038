"""The eigendecomposition that ZCA and PCA share."""

from bwref._arrays.namespaces import Array, Namespace

WHITENING_FLOOR = 64
"""The `decompose` floor for whitening a batch. The solver errs by a few roundings of the largest
eigenvalue, and that error over the floor is what an output's variance can exceed 1 by."""


def decompose(xp: Namespace, covariance: Array, roundings: int = 4) -> tuple[Array, Array]:
    """Descending, positive eigenvalues and the eigenvectors as columns, both as constants.

    The frameworks' own derivative of `eigh` divides by eigenvalue gaps, so it is never used.
    """
    # Negating sorts the eigenvalues downwards, and leaves the identity's axes in their order.
    negated, vectors = xp.eigh(-xp.stop_gradient(covariance))
    values = -negated
    # Below this an eigenvalue is the solver's rounding error, and may even be negative.
    floor = roundings * xp.epsilon(values) * values[..., :1]
    return xp.where(values > floor, values, floor), vectors


def orient(xp: Namespace, vectors: Array) -> Array:
    """The columns, each with the sign that makes its entry of largest magnitude positive.

    The first entry wins a tie. Every 2 × 2 correlation matrix has one, and without this rule
    rounding errors would choose the sign anew in each batch.
    """
    excess = xp.max(vectors, axis=-2, keepdims=True) + xp.min(vectors, axis=-2, keepdims=True)
    tie_break = 16 * xp.epsilon(vectors) * vectors[..., :1, :]
    return xp.where(excess + tie_break >= 0, vectors, -vectors)


def change_in_basis(xp: Namespace, covariance: Array, basis: Array) -> Array:
    """``Dᵀ (Σ − Σ₀) D``, which is zero but carries the derivative of Σ.

    Where no custom gradient can be attached, a series in it gives the first two derivatives.
    """
    change = covariance - xp.stop_gradient(covariance)
    return xp.multi_dot(xp.matrix_transpose(basis), change, basis)
