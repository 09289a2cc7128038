"""From a covariance to the maps that whiten and color, leaving out what is only rounding."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.checks import MAX_ENTRIES, listing, refuse
from bwref._arrays.namespaces import namespace_of
from bwref._batch.settings import Settings
from bwref._fitted.components import principal_components
from bwref._fitted.covariance import Covariance, covariance_to_whiten, solver_share
from bwref._fitted.maps import Dense, LowRank, Map, Product
from bwref._fitted.options import Options
from bwref._fitted.summary import Summary
from bwref._matrices.methods import BUILT_IN
from bwref._matrices.methods.eigen import orient
from bwref._matrices.solve import whitening_of_stack

_FEW_DIRECTIONS = 16
"""A fit of fewer is a small example more often than a mistake, and gets no warning."""


class Solution(NamedTuple):
    mean: NDArray[Any]
    whitening: Map
    coloring: Map
    rank: int
    variances: NDArray[Any]
    shrinkage: float


def derive_maps(summary: Summary, options: Options) -> Solution:
    count, features = summary.count, summary.layout.features
    if count < options.least_samples:
        raise ValueError(
            f"A covariance with ddof={options.ddof} needs at least {options.least_samples} "
            f"samples. Received: {count} sample{'s' * (count != 1)}"
        )
    if not options.spectral and features**2 > MAX_ENTRIES:
        allowed = f"a ZCA or PCA method for {features:,} features: only they have a low-rank form"
        raise refuse("method", options.method, allowed)
    given = covariance_to_whiten(summary, options)
    if options.spectral:
        solution = _by_spectrum(given, options, count)
    else:
        solution = _by_matrix(given, options)
    _warn_of_what_was_hardly_seen(given, options, count, solution.rank)
    return solution


def _warn_of_what_was_hardly_seen(
    given: Covariance, options: Options, count: int, rank: int
) -> None:
    if given.dead.any():
        warnings.warn(
            f"The features at {listing(np.flatnonzero(given.dead).tolist())} count as constant, "
            "since they deviate over 100,000 times less than the others, which are all of one "
            "size. If they only have another unit, rescale them.",
            stacklevel=5,
        )
    # New samples come out with about count / (count − rank) times the variance of the fitted ones.
    is_damped = given.ridge > 1e-4 * given.variances.mean()
    whitens_fully = not is_damped and options.base_method not in ("bn", "itn")
    if whitens_fully and rank >= _FEW_DIRECTIONS and count < 3 * rank:
        warnings.warn(
            f"{count:,} samples are few for whitening {rank:,} directions: the weakest are mostly "
            "chance, and new data will come out far from white. Pass `shrinkage='ledoit-wolf'` or "
            "fewer `n_components`, or fit on more samples.",
            stacklevel=5,
        )


def _wanted(options: Options, values: NDArray[Any]) -> int | None:
    """``n_components`` as a count, given the descending eigenvalues."""
    if not isinstance(share := options.n_components, float):
        return share
    totals = np.cumsum(values)
    return min(len(values), 1 + int(np.searchsorted(totals, share * totals[-1], "right")))


def _by_spectrum(given: Covariance, options: Options, count: int) -> Solution:
    scale, features, ridged = given.scale[:, None], len(given.mean), given.ridge > 0
    components = principal_components(given)
    wanted, found = _wanted(options, components.variances), len(components.variances)
    width = wanted or (min(count, features) if options.rotates else found)
    values, floors, axes, scoring, loadings, plain = components.first(
        width if options.rotates else min(width, found)
    )

    targets = (1 - given.shrinkage) * values + given.ridge
    # With a ridge the transform is to be invertible, so a doubtful direction is damped, not cut.
    kept = (values > floors) | (ridged & axes.any(axis=0))
    deviations = np.where(kept, np.sqrt(np.maximum(targets, floors)), 0.0)
    gains = np.divide(1, deviations, out=np.zeros_like(values), where=kept)
    rank = int(kept.sum())

    whitening: Map
    coloring: Map
    dense = given.root is None and 2 * width >= features  # One product is then faster than two.
    if options.rotates:
        signs = np.sign(np.sum(axes * np.asarray(orient(namespace_of(axes), axes)), axis=0))
        whitening = Dense(scoring * (signs * gains) / scale)
        coloring = Dense((loadings * (signs * deviations) * scale).T)
    else:
        rest = 0.0
        if ridged and wanted in (None, features) and found < features:
            # The gain outside the axes multiplies the whole sample, and is then subtracted within
            # them. Its floor keeps that subtraction from losing every digit.
            floor = max(solver_share(features) ** 2 * values[0], given.noise.mean())
            rest, rank = np.sqrt(max(given.ridge, floor)), features
        if rest or (plain[kept].all() and not dense):
            rest_gain, ones = 1 / rest if rest else 0.0, np.ones(features)
            whitening = LowRank(axes, gains - rest_gain, np.array(rest_gain), 1 / scale[:, 0], ones)
            coloring = LowRank(axes, deviations - rest, np.array(rest), ones, scale[:, 0])
        else:
            whitening = Product(scoring * gains / scale, axes)
            coloring = Product(axes, loadings * deviations * scale)
        if dense:
            whitening, coloring = whitening.dense(), coloring.dense()
    return Solution(given.mean, whitening, coloring, rank, values, given.shrinkage)


def _by_matrix(given: Covariance, options: Options) -> Solution:
    """Any method of the table, on the features that vary."""
    sample = given.covariance if given.root is None else given.root.T @ given.root
    xp, variances, features = namespace_of(sample), given.variances, len(sample)
    noise = given.noise + solver_share(features) * variances
    varies, leading = (variances > 0) | (given.ridge > 0), None
    if options.n_components not in (None, features):
        components = principal_components(given)
        leading = components.first(_wanted(options, components.variances) or features)
    elif options.base_method not in BUILT_IN and not given.ridge and varies.any():
        # A registered method would raise what is only rounding, so it gets the other components.
        components = principal_components(given)
        if (resolved := int(np.sum(components.variances > components.floors))) < varies.sum():
            leading = components.first(resolved)
    if leading is not None:
        sample = (leading.loadings * leading.variances) @ leading.loadings.T
        varies &= (np.diagonal(sample) > noise) | (given.ridge > 0)
    covariance = (1 - given.shrinkage) * sample
    if given.ridge > 0:
        covariance[np.diag_indices(features)] += np.maximum(given.ridge, noise)

    block, rank = np.ix_(varies, varies), int(varies.sum())
    whitening, coloring = np.zeros((2, features, features))
    if rank:
        covariance, noise, method = covariance[block], noise[varies], options.base_method
        if method == "cholesky" and not _is_definite(covariance - np.diag(noise / 2)):
            matrix = _skip_dependent(covariance, noise)
            inverse, rank = covariance @ matrix.T, int(np.count_nonzero(np.diagonal(matrix)))
        else:
            matrix = xp.to_numpy(whitening_of_stack(xp, Settings(method=method), covariance))
            inverse = np.linalg.inv(matrix)
        whitening[block], coloring[block] = matrix.T, inverse.T
    if leading is not None:
        whitening = leading.scoring @ (leading.loadings.T @ whitening)
        coloring = (coloring @ leading.scoring) @ leading.loadings.T
        rank = min(rank, int(leading.axes.any(axis=0).sum()))
    maps = Dense(whitening / given.scale[:, None]), Dense(coloring * given.scale)
    return Solution(given.mean, *maps, rank, variances, given.shrinkage)


def _is_definite(matrix: NDArray[Any]) -> bool:
    return bool(np.diagonal(matrix).min() > 0 and namespace_of(matrix).is_definite(matrix))


def _skip_dependent(covariance: NDArray[Any], noise: NDArray[Any]) -> NDArray[Any]:
    """Cholesky's G for a singular covariance, with zeros for features that earlier ones explain.

    Row j of G is feature j less its regression on those before it, scaled to variance 1.
    """
    matrix = np.zeros_like(covariance)
    for end in range(1, len(matrix) + 1):
        earlier, corner = matrix[: end - 1, :end], covariance[:end, :end]
        row = np.zeros(end)
        row[-1] = 1
        for _ in range(2):  # Gram–Schmidt is accurate only the second time.
            row -= (earlier @ (corner @ row)) @ earlier
        if (variance := row @ corner @ row) > row**2 @ noise[:end]:
            matrix[end - 1, :end] = row / np.sqrt(variance)
    return matrix
