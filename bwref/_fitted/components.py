"""The principal components of a covariance, whatever the units of its features.

An eigensolver errs by a share of the largest eigenvalue, which can be more than all the variance
of a small feature. So the correlation matrix is decomposed, and decides the rank. That whitens the
data, and a rotation then turns its axes into the principal ones. Any rotation keeps the data
white, so the rotation's own error does no harm.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.namespaces import namespace_of
from bwref._fitted.covariance import Covariance, solver_share
from bwref._matrices.methods.eigen import decompose

_ALIKE = 16
"""Deviations within this factor need no standardizing, which saves the second decomposition."""


class Components(NamedTuple):
    """k components of d features. The last axis of every array runs over them.

    Attributes:
        variances: In descending order.
        floors: The variance that rounding alone can explain.
        axes: (d, k), orthonormal, or zero for a component that is only rounding.
        scoring: Centred samples times this are their scores on the components.
        loadings: Scores times its transpose are the centred samples again.
        plain: Whether the axis can stand for the other two. They equal it in exact arithmetic,
            but do not let the rounding of a large feature into the score of a small one.
    """

    variances: NDArray[Any]
    floors: NDArray[Any]
    axes: NDArray[Any]
    scoring: NDArray[Any]
    loadings: NDArray[Any]
    plain: NDArray[Any]

    def first(self, count: int) -> "Components":
        """The first ``count``, with zeros for any that are missing."""
        if (missing := count - len(self.variances)) <= 0:
            # A slice would keep all the other columns alive.
            return Components(*(np.ascontiguousarray(x[..., :count]) for x in self))
        return Components(*(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) for x in self))


def principal_components(given: Covariance) -> Components:
    deviations = np.sqrt(given.variances)
    smallest = deviations.min(where=deviations > 0, initial=deviations.max())
    alike = deviations.max() <= _ALIKE * smallest
    units = np.ones_like(deviations) if alike else np.maximum(deviations, smallest)

    if given.root is None:
        xp, matrix = namespace_of(units), given.covariance / np.outer(units, units)
        values, axes = map(xp.to_numpy, decompose(xp, matrix))
    else:
        axes, singular_values, _ = np.linalg.svd((given.root / units).T, full_matrices=False)
        values = singular_values**2
    noise = np.einsum("i,ij,ij->j", given.noise / units**2, axes, axes)
    floors = np.maximum(noise, solver_share(len(units)) * values[0])
    standardized = Components(values, floors, axes, axes, axes, np.ones(len(values), bool))
    return standardized if alike else _in_units(standardized, units, given)


def _in_units(standardized: Components, units: NDArray[Any], given: Covariance) -> Components:
    """From the components of the standardized features to those of the features themselves."""
    values, floors, axes = standardized[:3]
    resolved = values > floors
    # A ridge keeps the directions that are only rounding. They count with their floor.
    used = resolved | (given.ridge > 0)
    lengths = np.sqrt(np.maximum(values, floors)[used])
    whitening = axes[:, used] / lengths / units[:, None]
    root = axes[:, used] * lengths * units[:, None]  # The covariance is root rootᵀ.

    # With the large rows first, a decomposition keeps the digits of the small ones.
    order = np.argsort(-units)
    axes, deviations, rotation = np.linalg.svd(root[order], full_matrices=False)
    axes = axes[np.argsort(order)]
    loadings = root @ rotation.T
    deviations = np.maximum(deviations, lengths.min(initial=np.inf) * units.min())  # never zero
    scoring, loadings = whitening @ rotation.T * deviations, loadings / deviations

    # The two ways to score differ on new samples outside the span of the fitted ones. There the
    # axes are PCA's definition, so they are used unless they are inexact or amplify rounding.
    inexact = np.abs(root.T @ (axes - scoring)).max(0, initial=0) > 1e-6 * deviations
    harmless = np.maximum(16 * given.noise @ scoring**2, 1e-4 * deviations**2)
    plain = ~inexact & (given.noise @ axes**2 <= harmless)
    if len(lengths) < np.count_nonzero(given.variances):
        scoring = np.where(plain, axes, scoring)

    variances, floors = (deviations**2 * (rotation**2 @ x[used]) for x in (resolved, ~resolved))
    descending = np.argsort(-variances, kind="stable")
    parts = variances, floors, axes, scoring, loadings, plain
    return Components(*(x[..., descending] for x in parts)).first(len(values))
