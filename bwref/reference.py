"""The paper as code: Huang et al., "An Investigation into the Stochasticity of Batch Whitening".

Read it from top to bottom, with the paper beside it. It is literal and slow, has no safeguard
against rounding, and imports nothing from this library, whose every fast path is tested against it.
It runs on NumPy, JAX, PyTorch and any other library of the array API. Give it float64.

The symbols are the paper's. A batch X is a d × m matrix with a sample in each **column**, and
``Sigma`` is Σ. Only the functions with a small ``x`` take samples as **rows**, as the rest of the
library does. In a backward pass, dA is the gradient of a loss with respect to A.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from array_api_compat import array_namespace, device

Array = Any

# Section 3.1: the whitening transformations φ₁, from Σ to G


def bn(Sigma: Array) -> Array:
    """Batch normalization: ``G = diag(Σ)^(-1/2)``."""
    return _diag(_diagonal(Sigma) ** -0.5)


def pca(Sigma: Array) -> Array:
    """PCA whitening: ``G = Λ^(-1/2) Dᵀ``, where ``Σ = D Λ Dᵀ``."""
    eigenvalues, D = _eigen(Sigma)
    return _diag(eigenvalues**-0.5) @ D.T


def zca(Sigma: Array) -> Array:
    """ZCA whitening: ``G = D Λ^(-1/2) Dᵀ``, which is PCA rotated back."""
    eigenvalues, D = _eigen(Sigma)
    return D @ _diag(eigenvalues**-0.5) @ D.T


def cholesky(Sigma: Array) -> Array:
    """CD whitening: ``G = L⁻¹``, where L is lower triangular and ``L Lᵀ = Σ``."""
    linalg = array_namespace(Sigma).linalg
    return linalg.inv(linalg.cholesky(Sigma))


def itn(Sigma: Array, T: int = 5) -> Array:
    """ItN, from the paper's reference [16]: T Newton steps towards ZCA. Many amplify rounding."""
    trace = _sum(_diagonal(Sigma))
    N, P = Sigma / trace, _identity(Sigma)
    for _ in range(T):
        P = (3 * P - P @ P @ P @ N) / 2
    return P / trace**0.5


def whitening_matrix(Sigma: Array, method: str, iterations: int = 5) -> Array:
    """φ₁ by its name. This library adds the ``-cor`` forms, which standardize first."""
    if method.endswith("-cor"):
        S = bn(Sigma)
        return whitening_matrix(S @ Sigma @ S, method.removesuffix("-cor"), iterations) @ S
    if method == "itn":
        return itn(Sigma, iterations)
    methods = {"bn": bn, "pca": pca, "zca": zca, "cholesky": cholesky}
    if method not in methods:
        raise ValueError(f"`method` must be one of {[*methods, 'itn']}. Received: {method!r}")
    return methods[method](Sigma)


# Section 3.2.2: groups


def in_groups(function: Callable[..., Array], size: int | None, *matrices: Array) -> Array:
    """Run ``function`` on each group's block of d × d matrices, and leave zeros between groups.

    A group is ``size`` consecutive features, or all of them for None. The last may be smaller.
    """
    xp, d = array_namespace(*matrices), matrices[0].shape[0]
    rows = []
    for start in range(0, d, size or d):
        stop = min(start + (size or d), d)
        block = function(*(matrix[start:stop, start:stop] for matrix in matrices))
        zeros = xp.zeros_like(matrices[0][start:stop, :])
        rows.append(xp.concat([zeros[:, :start], block, zeros[:, stop:]], axis=1))
    return xp.concat(rows, axis=0)


def shrink(Sigma: Array, m: float, shrinkage: float | str) -> Array:
    """This library's addition: one group's Σ of m samples, with smaller correlations.

    The paper has a ``shrinkage`` of 0. With ``"auto"``, the fewer the samples the more are lost.
    """
    if isinstance(shrinkage, str):
        g, k = Sigma.shape[0], 4 if m >= 8 else 32 / m
        shrinkage = k * g / (k * g + m)
    return (1 - shrinkage) * Sigma + shrinkage * _diag(_diagonal(Sigma))


# Sections 3 and 3.3: the estimation φ₂ of the population's statistics


class Population(NamedTuple):
    """The running averages of μ as a column, of Σ and of G. A fast layer keeps Σ or G."""

    mu: Array
    Sigma: Array
    G: Array


def running_average(population: Array, batch: Array, weight: Any) -> Array:
    """Eq. 2, where ``weight`` is λ. Keras's momentum is 1 − λ."""
    return (1 - weight) * population + weight * batch


# Section 4.1: the recovery φ₃, and Algorithm 1


def recover(X_hat: Array, W: Array | None = None, b: Array | None = None) -> Array:
    """Scale and shift if W is a vector γ, and coloring if it is a matrix. None does nothing."""
    if W is not None:
        X_hat = (_diag(W) if W.ndim == 1 else W) @ X_hat
    return X_hat if b is None else X_hat + b[:, None]


@dataclass(frozen=True)
class BatchWhitening:
    """Algorithm 1, for one choice from Table 1. ``estimate`` is "covariance" or "whitening"."""

    method: str
    estimate: str = "covariance"
    group_size: int | None = None
    epsilon: float = 1e-3
    iterations: int = 5
    shrinkage: float | str = 0
    weight: float = 0.1  # λ

    def __call__(
        self, X: Array, population: Population, training: bool, W: Array = None, b: Array = None
    ) -> tuple[Array, Population]:
        """From the batch X (line 1) to the output Y (line 2), and the population after it."""
        if training:  # line 3
            mu, X = center(X)  # as Section 3 assumes
            Sigma = self.covariance(X)  # line 4
            G = self.phi_1(Sigma)  # line 5
            X_hat = G @ X  # line 6, and Eq. 1
            population = Population(  # line 7
                running_average(population.mu, mu, self.weight),
                running_average(population.Sigma, Sigma, self.weight),
                running_average(population.G, G, self.weight),
            )
        else:  # line 8
            # The paper counts deriving Ĝ from the average of Σ as a part of φ₂, in line 7.
            G_hat = population.G if self.estimate == "whitening" else self.phi_1(population.Sigma)
            X_hat = G_hat @ (X - population.mu)  # line 9
        return recover(X_hat, W, b), population  # lines 10 and 11

    def covariance(self, X: Array) -> Array:
        """``Σ = X Xᵀ / m + εI`` of a centred batch, within each group."""
        m = X.shape[1]
        Sigma = X @ X.T / m + self.epsilon * _identity(X)
        return in_groups(lambda block: shrink(block, m, self.shrinkage), self.group_size, Sigma)

    def phi_1(self, Sigma: Array) -> Array:
        """G, with a whitening matrix for each group."""
        method, T = self.method, self.iterations
        return in_groups(lambda block: whitening_matrix(block, method, T), self.group_size, Sigma)

    def backward(self, X: Array, dX_hat: Array) -> Array:
        """Lines 4 to 6 in reverse: dX. The batch reaches X̂ directly, and through Σ and μ."""
        (_, X), m = center(X), X.shape[1]
        Sigma, dG = self.covariance(X), dX_hat @ X.T

        def of_one_group(Sigma: Array, dG: Array) -> Array:
            dSigma = whitening_matrix_backward(Sigma, dG, self.method, self.iterations)
            return shrink(dSigma, m, self.shrinkage)  # Shrinking is its own transpose.

        dSigma = in_groups(of_one_group, self.group_size, Sigma, dG)
        return center(self.phi_1(Sigma).T @ dX_hat + (dSigma + dSigma.T) @ X / m)[1]


def center(X: Array) -> tuple[Array, Array]:
    """μ as a column, and ``X − μ 1ᵀ``. The paper assumes this step at the start of Section 3."""
    mu = array_namespace(X).mean(X, axis=1, keepdims=True)
    return mu, X - mu


def initial_population(X: Array) -> Population:
    """A mean of zero and identity matrices, for batches like X."""
    return Population(0 * _identity(X)[:, :1], _identity(X), _identity(X))


def whiten(
    x: Array,
    method: str,
    *,
    group_size: int | None = None,
    epsilon: float = 1e-3,
    iterations: int = 5,
    shrinkage: float | str = 0,
) -> Array:
    """Lines 4 to 6 for samples in rows: the definition of `bwref.whiten`."""
    if len(x.shape) != 2:
        raise ValueError(f"`x` must have the shape (samples, features). Received: {x.shape}")
    layer = BatchWhitening(method, "covariance", group_size, epsilon, iterations, shrinkage)
    return layer(x.T, initial_population(x.T), training=True)[0].T


# The backward passes of φ₁, from dG to dΣ. The paper leaves them to its supplement.


def whitening_matrix_backward(Sigma: Array, dG: Array, method: str, iterations: int = 5) -> Array:
    """dΣ for `whitening_matrix`. Only its symmetric part has a meaning."""
    if method.endswith("-cor"):  # G = φ₁(R) S, with R = S Σ S and S = bn(Σ)
        S, inner = bn(Sigma), method.removesuffix("-cor")
        R = S @ Sigma @ S
        dR = whitening_matrix_backward(R, dG @ S, inner, iterations)
        dS = whitening_matrix(R, inner, iterations).T @ dG + (dR + dR.T) @ S @ Sigma
        return S @ dR @ S + bn_backward(Sigma, dS)
    if method == "itn":
        return itn_backward(Sigma, dG, iterations)
    rules = {"bn": bn_backward, "pca": pca_backward, "zca": zca_backward}
    return (rules | {"cholesky": cholesky_backward})[method](Sigma, dG)


def bn_backward(Sigma: Array, dG: Array) -> Array:
    """``dΣᵢᵢ = −½ dGᵢᵢ Σᵢᵢ^(-3/2)``."""
    return _diag(-0.5 * _diagonal(dG) * _diagonal(Sigma) ** -1.5)


def pca_backward(Sigma: Array, dG: Array) -> Array:
    """``dΣ = D (F ∘ Dᵀ dD + dΛ) Dᵀ``. ``Fᵢⱼ = 1 / (σⱼ − σᵢ)`` fails at tied eigenvalues."""
    (eigenvalues, D), identity = _eigen(Sigma), _identity(Sigma)
    dD = dG.T @ _diag(eigenvalues**-0.5)
    dLambda = _diag(-0.5 * _diagonal(dG @ D) * eigenvalues**-1.5)
    F = (1 - identity) / (eigenvalues[None, :] - eigenvalues[:, None] + identity)
    return D @ (F * (D.T @ dD) + dLambda) @ D.T


def zca_backward(Sigma: Array, dG: Array) -> Array:
    """``dΣ = D (K ∘ Dᵀ dG D) Dᵀ``, with ``Kᵢⱼ = −1 / (sᵢ sⱼ (sᵢ + sⱼ))`` and ``s = √σ``."""
    eigenvalues, D = _eigen(Sigma)
    s_i, s_j = eigenvalues[:, None] ** 0.5, eigenvalues[None, :] ** 0.5
    K = -1 / (s_i * s_j * (s_i + s_j))
    return D @ (K * (D.T @ dG @ D)) @ D.T


def cholesky_backward(Sigma: Array, dG: Array) -> Array:
    """``dΣ = −Gᵀ Φ(dG Gᵀ) G``, where Φ keeps the lower triangle and halves the diagonal."""
    G = cholesky(Sigma)
    A = dG @ G.T
    return -G.T @ (array_namespace(A).tril(A) - _diag(_diagonal(A)) / 2) @ G


def itn_backward(Sigma: Array, dG: Array, T: int = 5) -> Array:
    """Newton's steps in reverse, and then the two places where the trace enters."""
    trace = _sum(_diagonal(Sigma))
    N, dN, dP = Sigma / trace, 0 * Sigma, dG / trace**0.5
    for steps in reversed(range(T)):
        P = itn(Sigma, steps) * trace**0.5  # Like N, it is symmetric.
        dN = dN - P @ P @ P @ dP / 2
        dP = (3 * dP - dP @ N @ P @ P - P @ dP @ N @ P - P @ P @ dP @ N) / 2
    d_trace = -(_sum(dG * itn(Sigma, T)) / 2 + _sum(dN * N)) / trace
    return dN / trace + d_trace * _identity(Sigma)


# Sections 3.2.1 and 3.3: the measures of stochasticity


def snd(normalize: Callable[[Array], Array], x: Array, batches: Sequence[Array]) -> Array:
    """Eq. 3: how far the output of the sample ``x`` moves as it joins each of the ``batches``.

    These have samples in rows, as ``normalize`` takes them. A method's SND is the mean over many x.
    """
    xp = array_namespace(x)
    outputs = xp.stack([normalize(xp.concat([x[None, :], batch]))[0, :] for batch in batches])
    return xp.mean(xp.linalg.vector_norm(outputs - xp.mean(outputs, axis=0), axis=1))


def diversity(matrices: Sequence[Array]) -> tuple[Array, Array]:
    """Eq. 4: each entry's standard deviation δ over a sequence of Σ or G, and the normalized δ̃."""
    xp = array_namespace(*matrices)
    M = xp.stack(list(matrices))
    return xp.std(M, axis=0), xp.std(M / xp.sum(M**2, axis=0) ** 0.5, axis=0)


# This library's other addition: an average that chooses its own λ


class SteeredWeight:
    """Gives λ for each batch of one group, in turn. It is what ``momentum="auto"`` does.

    A slow average follows the features' level, and misses each batch by some vector. If the misses
    keep pointing one way the average lags, and λ rises. If they cancel they are noise, and λ sinks.
    A batch of fewer than ``enough`` samples cannot get all the weight. That is 16 times the group
    size for a method that whitens fully, unless its shrinkage is "auto".
    """

    def __init__(self, enough: int = 1) -> None:
        self.enough = enough
        self.level = self.miss = self.squared_miss = self.deviation = 0.0
        self.weight, self.last_m, self.is_first = 0.1, 0, True

    def __call__(self, mu: Array, Sigma: Array, G: Array, m: int) -> float:
        """λ for a batch of m samples with these statistics. Here ``mu`` is a vector."""
        full_m, self.last_m = max(m, self.last_m), m
        if m > full_m / 2:  # An epoch's short last batch does not steer, and counts by its size.
            deviation = _diagonal(Sigma) ** 0.5
            usual = running_average(self.deviation, deviation, 1 if self.is_first else 0.1)
            steady_G = G @ _diag(deviation / usual)  # A small batch's own deviations are noisy.
            miss = mu + deviation - self.level
            self.level, self.deviation = self.level + 0.1 * miss, usual
            self.miss = running_average(self.miss, miss, 0.1)
            squared_miss = _sum((steady_G @ miss) ** 2)
            self.squared_miss = running_average(self.squared_miss, squared_miss, 0.1)
            persistence = float(_sum((steady_G @ self.miss) ** 2) / self.squared_miss)

            sunk = 1 / (1 / self.weight + 1 / 4)
            least = min(max(full_m / 10_000, sunk, 0.01), 0.1)
            most = min(max(full_m / self.enough, 0.1), 1)
            self.weight = 0.1 if self.is_first else min(max(12 * persistence**2, least), most)
            self.is_first = False
        return self.weight * m / full_m


# Small helpers


def _eigen(Sigma: Array) -> tuple[Array, Array]:
    """Descending eigenvalues, and D. Each column's first entry of largest size is positive."""
    xp = array_namespace(Sigma)
    eigenvalues, D = (xp.flip(each, axis=-1) for each in xp.linalg.eigh(Sigma))
    sizes = xp.round(xp.abs(D) * 1e12)  # so that rounding errors do not break a tie
    largest = _diagonal(xp.take(D, xp.argmax(sizes, axis=0), axis=0))
    return eigenvalues, D * xp.sign(largest)


def _identity(like: Array) -> Array:
    return array_namespace(like).eye(like.shape[0], dtype=like.dtype, device=device(like))


def _diag(vector: Array) -> Array:
    return vector * _identity(vector)


def _diagonal(matrix: Array) -> Array:
    return array_namespace(matrix).linalg.diagonal(matrix)


def _sum(entries: Array) -> Array:
    return array_namespace(entries).sum(entries)
