"""From a summary to the covariance that is to be whitened, and how far it can be trusted."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._fitted.higher_moments import ledoit_wolf
from bwref._fitted.options import Options
from bwref._fitted.summary import Summary

_FLOAT64 = float(np.finfo(np.float64).eps)
_FLOAT32 = float(np.finfo(np.float32).eps)
_FLOAT16 = float(np.finfo(np.float16).eps)

_MARGIN = 64
"""A direction this many roundings clear of zero is whitened to within a few percent."""

_MANY = 32
"""So many features of one size are taken to share a unit, as an embedding's do."""


class Covariance(NamedTuple):
    """``Σ = (1 − shrinkage) S + ridge · I``, for the features divided by ``scale``.

    Without centring, S is the second moment about zero, and ``mean`` is zero.

    Attributes:
        covariance: S, or None if there are fewer samples than features.
        root: Then an (m, d) matrix with ``S = rootᵀ root``.
        variances: The diagonal of S, which is zero for a feature that holds only rounding.
        noise: For each feature, the variance that rounding alone can explain.
        dead: Which features vary, but count as constant beside the others.
    """

    mean: NDArray[Any]
    scale: NDArray[Any]
    covariance: Any
    root: Any
    variances: NDArray[Any]
    noise: NDArray[Any]
    shrinkage: float
    ridge: float
    dead: NDArray[Any]


def solver_share(features: int) -> float:
    """The share of the largest eigenvalue below which a decomposition resolves nothing."""
    return max(features, _MARGIN) * _FLOAT64


def covariance_to_whiten(summary: Summary, options: Options) -> Covariance:
    count, features = summary.count, summary.layout.features
    covariance: Any = None
    root: Any = None
    if summary.moments is None:
        root = np.concatenate(summary.rows, dtype=np.float64)
        pivot = root[0].copy()
        root -= pivot  # so that a constant becomes exactly zero
        root -= (offset := root.mean(axis=0))
        mean, variances = pivot + offset, np.einsum("ij,ij->j", root, root) / count
    else:
        mean, variances = summary.moments.mean, np.diagonal(summary.moments.covariance[0])
    about_mean = variances
    if not options.center:
        with np.errstate(over="ignore"):
            variances = variances + mean**2
    if not np.isfinite(variances).all():
        raise ValueError("The samples are so large that their moments overflow")

    # A feature that varies by less than the spacing of numbers near its mean is constant.
    spacing, share = _rounding(summary, mean, about_mean)
    varies = np.sqrt(variances) > spacing
    if options.spectral and not options.standardizes and varies.any():
        # So is what a difference of equal numbers leaves, such as a sum of shares less 1.
        typical = np.quantile(variances[varies], 0.5, method="lower")
        varies &= variances > (_MARGIN * _FLOAT64) ** 2 * typical
    dead = _dead(variances, varies)
    varies &= ~dead
    correction = count / (count - options.ddof)
    variances = np.where(varies, correction * variances, 0.0)
    scale = np.sqrt(np.where(varies & options.standardizes, variances, 1.0))
    weights = varies / scale
    variances = variances * weights**2

    # Shrinkage is estimated from the covariance with divisor m, whatever `ddof` is.
    if summary.moments is None:
        if not options.center:
            root += mean
        root *= weights / math.sqrt(count)
    else:
        covariance = summary.moments.covariance[0] * weights
        if not options.center:
            covariance += np.outer(mean, mean * weights)
        covariance *= weights[:, None]
    shrinkage = options.shrinkage or 0.0
    if isinstance(shrinkage, str):
        shrinkage = _estimate(summary, covariance, root, weights, center=options.center)
    if root is None:
        covariance *= correction
    else:
        root *= math.sqrt(correction)

    # The samples were rounded, their products were, and so will be those of the transform.
    products = summary.product_epsilon * 16 * math.sqrt(max(features, 256))
    share += products if products > 1e-9 else 0.0
    # The products were of centred samples in any case.
    noise = (spacing * weights) ** 2 + share * correction * about_mean * weights**2
    ridge = shrinkage * float(variances.mean()) + options.epsilon
    origin = mean if options.center else np.zeros_like(mean)
    return Covariance(origin, scale, covariance, root, variances, noise, shrinkage, ridge, dead)


def _dead(variances: NDArray[Any], varies: NDArray[Any]) -> NDArray[Any]:
    """The features that hold next to nothing, among many others that share a unit.

    A network's dead unit leaves such a residue, and whitening would raise it to the size of the
    signal. In a table, a small column may only have another unit, and stays.
    """
    deviations = np.sqrt(variances)
    typical = np.median(deviations[varies]) if varies.any() else 0.0
    # Tiny both beside the others and by itself, unlike a flag beside sums of money.
    tiny = varies & (deviations < _MARGIN * _FLOAT32 * min(typical, 1))
    alike = np.count_nonzero(varies & (typical / 4 < deviations) & (deviations < 4 * typical))
    share_a_unit = alike >= max(_MANY, 0.9 * np.count_nonzero(varies & ~tiny))
    return np.asarray(share_a_unit & tiny)


def _rounding(summary: Summary, mean: NDArray[Any], variances: NDArray[Any]) -> tuple[Any, float]:
    """What the samples' rounding explains: a deviation from the mean, and a share of variance."""

    def bounds(epsilon: float) -> tuple[Any, float]:
        # Half precision cannot afford the margins, and needs none: transforms compute in float32.
        if epsilon >= _FLOAT16:
            return epsilon / 2 * np.abs(mean), epsilon**2
        # Float64 can also allow for the roundings of the arithmetic that made a feature.
        return max(epsilon, _MARGIN * _FLOAT64) * np.abs(mean), (_MARGIN * epsilon) ** 2

    spacing, share = bounds(summary.data_epsilon)
    for epsilon, count in summary.coarser:
        # The errors of a few samples lie in as few directions, and so add up there. But they
        # explain no more than those samples' part of the variance.
        weight = min(1, (count + len(mean)) / summary.count)
        own_spacing, own_share = bounds(epsilon)
        part = np.minimum(weight * own_spacing**2, 2 * count / summary.count * variances)
        spacing, share = np.hypot(spacing, np.sqrt(part)), share + weight * own_share
    return spacing, share


def _estimate(
    summary: Summary, covariance: Any, root: Any, weights: NDArray[Any], *, center: bool
) -> float:
    count = summary.count
    if root is None:
        assert summary.tails is not None
        assert summary.moments is not None
        tails = summary.tails if center else summary.tails.about(summary.moments, np.zeros(()))
        small, fourth_power = covariance, tails.fourth_power(weights**2)
    else:
        small = root @ root.T  # It has the trace and the norm of the covariance.
        fourth_power = count * float(np.sum(np.diagonal(small) ** 2))
    trace, square_norm = float(np.trace(small)), float(np.vdot(small, small))
    return ledoit_wolf(count, summary.layout.features, trace, square_norm, fourth_power)
