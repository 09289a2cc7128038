"""What dropout before a norm does to the statistics that the norm learns.

The formulas are those of Li et al., "Understanding the Disharmony between Dropout and Batch
Normalization by Variance Shift" (2019), and the equation numbers those of its supplement. p is
the keep probability, c the input's mean, v its variance and ρ the correlation of any two features.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from bwref._arrays.checks import refuse
from bwref._arrays.inputs import read_together
from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.ridge import is_not_covariance
from bwref._naming import published_as


@published_as("bwref.dropout")
class Variances(NamedTuple):
    """The variance that a norm sees, as a number or one for each feature or unit.

    Attributes:
        train: With dropout on.
        test: With dropout off.

    Example:
        >>> dropout_variances(0.5, mean=0.0, variance=[1.0, 2.0]).train.tolist()
        [2.0, 4.0]
    """

    train: Any
    test: Any


def dropout_variances(
    keep: Any, mean: Any, variance: Any, *, correlation: Any = 0.0, weights: Any = None
) -> Variances:
    """The variances whose ratio is `variance_shift`, which has the same arguments: Eq. 1 and 2.

    ``Var_test = v (Σᵢ wᵢ² + ρ Σᵢ≠ⱼ wᵢ wⱼ)`` and
    ``Var_train = Var_test + (1 − p) / p · (c² + v) Σᵢ wᵢ²``.

    Example:
        >>> dropout_variances(0.5, mean=1.0, variance=1.0)
        Variances(train=3.0, test=1.0)
    """
    given = {"keep": keep, "mean": mean, "variance": variance, "correlation": correlation}
    xp, (p, c, v, rho, w) = read_together(**given, weights=1.0 if weights is None else weights)
    _check(xp, keep=p, variance=v, correlation=rho)
    noise = _noise(p, c, v)
    if weights is None:
        return Variances(*_as_given((v + noise, v + 0 * noise), *given.values()))

    if w.ndim not in (1, 2) or w.shape[0] == 0:
        raise refuse("weights.shape", tuple(w.shape), "(d,), or (d, units) as a dense kernel")
    inputs = w.shape[0]
    for name, value in zip(given, (p, c, v, rho), strict=True):
        if tuple(value.shape) not in [(), *([] if name == "correlation" else [(inputs,)])]:
            allowed = "()" if name == "correlation" else f"() or ({inputs},), to fit `weights`"
            raise refuse(f"{name}.shape", tuple(value.shape), allowed)
    # Below this no features can all have the same correlation with each other.
    _require(xp, "correlation", rho, rho * (inputs - 1) >= -1, f"at least −1/{inputs - 1}")

    units = w if w.ndim == 1 else xp.matrix_transpose(w)
    separate = xp.sum(units * units * v, axis=-1)
    test = (1 - rho) * separate + rho * xp.sum(units * xp.sqrt(v), axis=-1) ** 2
    return Variances(test + xp.sum(units * units * noise, axis=-1), test)


def variance_shift(
    keep: Any, mean: Any, variance: Any, *, correlation: Any = 0.0, weights: Any = None
) -> Any:
    """``Var_test / Var_train`` at a norm that follows dropout. 1 means no shift.

    Straight after dropout it is ``v / ((c² + v) / p − c²)``. With a linear layer between them it
    is Eq. 4, ``(v + k) / ((c² + v) / p − c² + k)``, where ``k = v ρ (d cos²θ − 1)`` and
    ``cos²θ = (Σ w)² / (d ‖w‖²)``. The equations are those of the supplement to Li et al. (2019).

    Args:
        keep: p, in (0, 1]. This is one minus Keras's ``rate``.
        mean: c. Like ``keep`` and ``variance``, a number or one value per feature.
        variance: v.
        correlation: ρ. It matters only with ``weights``.
        weights: The linear layer's, of shape (d,) or (d, units).

    Returns:
        A float for numbers, and otherwise an array: one value per feature, or per unit.

    Example:
        >>> variance_shift(0.5, mean=0.0, variance=1.0)
        0.5
        >>> float(variance_shift(0.5, 0.0, 1.0, correlation=0.25, weights=[1.0] * 33))
        0.9
    """
    train, test = dropout_variances(keep, mean, variance, correlation=correlation, weights=weights)
    return _ratio(test, train)


def dropout_correlation(keep: Any, mean: Any, variance: Any, correlation: Any) -> Any:
    """The correlation of two features after dropout, ``ρ v / ((c² + v) / p − c²)``: Eq. 3.

    The arguments are as for `variance_shift`. Arrays broadcast against each other.

    Example:
        >>> dropout_correlation(0.5, mean=0.0, variance=1.0, correlation=0.8)
        0.4
    """
    xp, (p, c, v, rho) = read_together(
        keep=keep, mean=mean, variance=variance, correlation=correlation
    )
    _check(xp, keep=p, variance=v, correlation=rho)
    return _as_given([rho * _ratio(v, v + _noise(p, c, v))], keep, mean, variance, correlation)[0]


def uout_shift(beta: Any, mean: Any, variance: Any) -> Any:
    """`variance_shift` for Uout, which multiplies by ``1 + r``, with r uniform in (−β, β).

    It is ``v / (v + β² (c² + v) / 3)``, for numbers or arrays that broadcast.

    Example:
        >>> round(uout_shift(0.1, mean=0.0, variance=1.0), 4)
        0.9967
    """
    xp, (b, c, v) = read_together(beta=beta, mean=mean, variance=variance)
    _check(xp, beta=b, variance=v)
    return _as_given([_ratio(v, v + b * b * (c * c + v) / 3)], beta, mean, variance)[0]


def dropout_covariance(keep: Any, mean: Any, covariance: Any) -> Any:
    """The covariance that whitening learns after dropout: ``Σ + (1 − p) / p · diag(Σᵢᵢ + μᵢ²)``.

    Args:
        keep: p, in (0, 1].
        mean: μ: a number, or shape (..., d).
        covariance: Σ, without dropout; shape (..., d, d), as the result is.

    Example:
        >>> dropout_covariance(0.5, [0.0, 1.0], [[1.0, 0.5], [0.5, 1.0]]).tolist()
        [[2.0, 0.5], [0.5, 3.0]]
    """
    _, train, _ = _covariances(keep, mean, covariance)
    return train


def covariance_shift(keep: Any, mean: Any, covariance: Any) -> Any:
    """The variance shift along each principal direction of a whitened output, in descending order.

    These are the eigenvalues of ``Σ_train⁻¹ Σ``, with ``Σ_train`` and the arguments as for
    `dropout_covariance`. Correlated features make the smallest far worse than any one feature's.
    The result has shape (..., d).

    Example:
        >>> covariance_shift(0.5, 0.0, [[1.0, 0.9], [0.9, 1.0]]).round(2).tolist()
        [0.66, 0.09]
    """
    xp, train, test = _covariances(keep, mean, covariance)
    singular = ~xp.all(xp.diagonal(train) > 0, axis=-1)
    if xp.is_concrete(singular) and bool(xp.any(singular | ~xp.is_definite(_unit(xp, train)))):
        raise ValueError(
            "The covariance with dropout is singular, so it cannot be whitened. Add the layer's "
            "`epsilon` to the diagonal of `covariance`."
        )
    whitening = xp.inverse_cholesky(train)
    return -xp.eigvalsh(-xp.multi_dot(whitening, test, xp.matrix_transpose(whitening)))


def _covariances(keep: Any, mean: Any, covariance: Any) -> tuple[Namespace, Array, Array]:
    xp, (p, c, test) = read_together(keep=keep, mean=mean, covariance=covariance)
    _check(xp, keep=p)
    shape = tuple(test.shape)
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise refuse("covariance.shape", shape, "(..., d, d)")
    for name, value in (("keep", p), ("mean", c)):
        if value.ndim and value.shape[-1] != shape[-1]:
            raise refuse(f"{name}.shape", tuple(value.shape), f"() or (..., {shape[-1]})")
    invalid = is_not_covariance(xp, _unit(xp, test))
    if xp.is_concrete(invalid) and bool(xp.any(invalid)):
        raise ValueError("`covariance` must be symmetric and positive semi-definite.")
    return xp, test + xp.diagonal_matrix(_noise(p, c, xp.diagonal(test))), test


def _unit(xp: Namespace, covariance: Array) -> Array:
    """Give constant features a variance of 1."""
    return covariance + xp.diagonal_matrix(xp.cast(xp.diagonal(covariance) == 0, covariance.dtype))


def _noise(keep: Array, mean: Array, variance: Array) -> Array:
    """The variance that dropout adds."""
    return (1 - keep) / keep * (mean * mean + variance)


def _ratio(test: Any, train: Any) -> Any:
    """``test / train``, or 1 where a dead feature makes both 0."""
    if isinstance(train, float):
        return test / train if train else 1.0
    xp, (test, train) = read_together(test=test, train=train)
    return xp.where(train > 0, test, 1.0) / xp.where(train > 0, train, 1.0)


def _as_given(results: Any, *arguments: Any) -> list[Any]:
    plain = all(isinstance(argument, numbers.Real) for argument in arguments)
    return [float(result) if plain else result for result in results]


_RANGES: dict[str, tuple[Callable[[Array], Array], str]] = {
    "keep": (lambda p: (p > 0) & (p <= 1), "a probability in (0, 1]"),
    "variance": (lambda v: v >= 0, "0 or more"),
    "correlation": (lambda rho: (rho >= -1) & (rho <= 1), "from −1 to 1"),
    "beta": (lambda beta: beta >= 0, "0 or more"),
}


def _check(xp: Namespace, **values: Array) -> None:
    for name, value in values.items():
        holds, allowed = _RANGES[name]
        _require(xp, name, value, holds(value), allowed)


def _require(xp: Namespace, name: str, value: Array, holds: Array, allowed: str) -> None:
    if xp.is_concrete(holds) and not bool(xp.all(holds)):
        raise refuse(name, float(xp.reshape(value, (-1,))[~xp.reshape(holds, (-1,))][0]), allowed)
