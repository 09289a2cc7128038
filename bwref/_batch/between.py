"""The work on the small matrices that lies between a step's passes over the activations."""

from typing import Any, NamedTuple

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.replicas import Replicas
from bwref._batch.recovery import combine, combine_backward
from bwref._batch.settings import Settings
from bwref._batch.shrinkage import shrunk
from bwref._matrices import solve as method
from bwref._matrices.moments import Moments, SplitMoments, divisor


class Matrices(NamedTuple):
    """The small matrices that the output and the backward pass need."""

    whitening: Array  # G
    combined: Array  # M = W G
    of_method: Any  # what the method saved for its own backward pass


def solve(
    xp: Namespace, settings: Settings, split: SplitMoments, weight: Array | None
) -> tuple[Array, Array, Matrices]:
    """Between `measure` and `apply`: the mean, Σ with its shrinkage and ridge, and G and M."""
    samples, mean, measured = split.joined()
    groups = Groups.of(mean, measured)
    moments = Moments(samples, mean, shrunk(xp, settings.shrinkage, groups, samples, measured))
    covariance, whitening, saved = method.solve(xp, settings, moments)
    combined = combine(xp, groups, whitening, weight)
    return mean, covariance, Matrices(whitening, combined, saved)


def solve_backward(
    xp: Namespace,
    settings: Settings,
    samples: Array,
    matrices: Matrices,
    weight: Array | None,
    dy_total: Array,
    d_combined: Array,
    replicas: Replicas | None = None,
) -> tuple[Array | None, Array, Array]:
    """Between `reduce` and `input_gradient`: dW, ``(dS + dSᵀ) / m``, and the offset of dx."""
    whitening, combined, saved = matrices
    groups, blocks = Groups.of(dy_total, whitening), Groups.of(dy_total, combined)
    d_whitening, d_weight = combine_backward(xp, groups, d_combined, whitening, weight)
    if replicas:
        d_whitening, dy_total = replicas.sum(xp, d_whitening, dy_total)
    m = divisor(xp, samples)
    d_shrunk = method.solve_backward(xp, settings, groups, d_whitening / m, saved)
    d_covariance = shrunk(xp, settings.shrinkage, groups, samples, d_shrunk)
    return d_weight, d_covariance, gradient_offset(xp, blocks, dy_total / m, combined)


def gradient_offset(xp: Namespace, blocks: Groups, mean: Array, matrices: Array) -> Array:
    """Centring dy would be one more pass over it, so its ``mean`` goes through M as a bias."""
    return blocks.unstack(xp, -xp.sum(blocks.stack(xp, mean)[..., None] * matrices, axis=-2))
