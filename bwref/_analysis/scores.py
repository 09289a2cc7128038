"""How near generated samples come to real ones, given a network's view of both."""

from bwref._arrays.namespaces import Array, namespace_of
from bwref._matrices.methods.eigen import decompose
from bwref._matrices.moments import Moments


def frechet_distance(first: Moments, second: Moments) -> float:
    """``‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁ Σ₂)^½)``, for covariances with divisor m − 1."""
    xp, roots = namespace_of(first.mean), []
    for count, _, covariance in (first, second):
        values, vectors = decompose(xp, covariance[0, ...] * count / (count - 1))
        roots.append(vectors * xp.sqrt(values))
    # The singular values of this product are the eigenvalues of (Σ₁ Σ₂)^½, singular or not.
    overlap = xp.sum(xp.linalg.svdvals(xp.multi_dot(xp.matrix_transpose(roots[0]), roots[1])))
    apart, traces = first.mean - second.mean, sum(xp.sum(root * root) for root in roots)
    return max(0.0, float(xp.sum(apart * apart) + traces - 2 * overlap))


def inception_score(probabilities: Array) -> float:
    """``exp E KL(p(y|x) ‖ p(y))`` for rows ``p(y|x)``: their mean's entropy less their own."""
    xp = namespace_of(probabilities)

    def entropy(p: Array) -> Array:
        return -xp.sum(p * xp.log(xp.where(p > 0, p, 1.0)), axis=-1)

    return float(xp.exp(entropy(xp.mean(probabilities, axis=0)) - xp.mean(entropy(probabilities))))
