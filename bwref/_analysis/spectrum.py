"""How well conditioned a batch is: the eigenvalues of its covariance."""

import math
from typing import Any

from bwref._arrays.checks import MAX_ENTRIES, check_axis, refuse
from bwref._arrays.inputs import read, require_finite, require_values
from bwref._arrays.namespaces import Array, Namespace
from bwref._batch import step
from bwref._batch.settings import Settings
from bwref._matrices.methods.eigen import change_in_basis, decompose

_FLOAT32 = 2.0**-23


def spectrum(x: Any, *, axis: int = -1) -> Any:
    """The eigenvalues of the covariance of all of x's features, in descending order.

    That of a whitened output shows how much whitening its groups or its iterations left undone.
    An eigenvalue that rounding alone could explain is returned as 0, so the positive ones count
    the rank, whatever the features' units.

    Args:
        x: An array of rank 2 or more, with d features along ``axis``.

    Returns:
        Shape (d,), in float32 at least. Every framework can take its first derivative.

    Example:
        >>> spectrum([[2, 1, 1], [-2, 1, 1], [2, 0, 0], [-2, 0, 0]]).round(6)
        array([4. , 0.5, 0. ])
    """
    xp, array, _ = given = read("x", x)
    if check_axis(axis, array.shape) ** 2 > MAX_ENTRIES:
        allowed = f"a shape whose covariance has at most {MAX_ENTRIES:,} entries"
        raise refuse("x.shape", tuple(array.shape), allowed)
    require_finite("x", array)
    _, mean, covariance = step.measure(xp, Settings(method="zca", axis=axis), xp.widen(array))
    covariance = covariance[0, ...]
    values = eigenvalues(xp, xp.stop_gradient(covariance), given.epsilon, xp.stop_gradient(mean))
    if xp.differentiates and xp.recorded_by(covariance) != "nothing":
        # This adds zeros, which carry each eigenvalue's first derivative.
        change = change_in_basis(xp, covariance, decompose(xp, covariance)[1])
        values = xp.where(values > 0, values + xp.diagonal(change), values)
    return xp.cast(values, array.dtype)


def condition_number(x: Any, *, axis: int = -1) -> float:
    """The largest of `spectrum` over its smallest: 1 for white data, infinite if it is singular.

    ``x`` is an array of rank 2 or more, with its features along ``axis``.

    Example:
        >>> condition_number([[2.0, 1.0], [-2.0, 1.0], [2.0, 0.0], [-2.0, 0.0]])
        16.0
    """
    xp, array, _ = read("x", x)
    require_values("condition_number", array)
    values = xp.stop_gradient(spectrum(x, axis=axis))
    return float(values[0]) / float(values[-1]) if values[-1] > 0 else float("inf")


def eigenvalues(xp: Namespace, covariance: Array, data_epsilon: float, mean: Any = 0.0) -> Array:
    """Descending eigenvalues, with zeros for those within the data's or the solver's rounding.

    That is judged on the correlation matrix, so that no feature's unit hides another.
    """
    variances = xp.diagonal(covariance)
    # Half precision cannot afford a margin. Float64 allows for the arithmetic that made the data.
    spacing = data_epsilon / 2 if data_epsilon > _FLOAT32 else max(data_epsilon, 64 * 2.0**-52)
    noise = data_epsilon**2 * variances + (spacing * mean) ** 2
    deviations = xp.sqrt(xp.where(variances > noise, variances, 0.0))
    gains = 1 / xp.where(deviations > 0, deviations, math.inf)
    values, vectors = xp.eigh(covariance * gains * gains[:, None])
    share = max(4 * min(data_epsilon, _FLOAT32) ** 2, values.shape[-1] * xp.epsilon(values))
    floors = xp.sum((noise * gains * gains)[:, None] * vectors * vectors, axis=0)
    resolved = (values > floors) & (values > share * values[-1])

    # The covariance is root rootᵀ. With the large rows first, and made triangular, it loses no
    # digits of its small singular values.
    root = deviations[:, None] * vectors * xp.sqrt(xp.where(resolved, values, 0.0))
    root = xp.take(root, xp.argsort(-deviations), axis=0)
    singular_values = xp.linalg.svdvals(xp.linalg.qr(xp.matrix_transpose(root))[1])
    rank = xp.sum(xp.cast(resolved, xp.indices(0).dtype))
    return xp.where(xp.counting(values.shape[0]) < rank, singular_values**2, 0.0)
