"""From a batch's covariances to its whitening matrices and back, safely for every method."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods import METHODS, Method
from bwref._matrices.moments import Moments
from bwref._matrices.ridge import add_ridge, rescue


class MethodSettings(Protocol):
    """The settings that the small matrices depend on."""

    @property
    def method(self) -> str: ...
    @property
    def epsilon(self) -> float: ...
    @property
    def iterations(self) -> int: ...


class Solved(NamedTuple):
    covariance: Array  # Σ as the method saw it, ridge included
    whitening: Array  # NaN for a group whose Σ is not finite
    saved: Any  # what the backward pass needs


def has_bounded_gain(settings: MethodSettings) -> bool:
    """Whether the method amplifies neither the batch's rounding nor a direction that Σ lacks."""
    return not METHODS[settings.method].needs_definite(settings.iterations)


def whiten_groups(xp: Namespace, settings: MethodSettings, moments: Moments) -> Solved:
    """Add the ridge to each group's covariance ``S = xcᵀ xc / m``, and run the method on it."""
    method, groups = METHODS[settings.method], Groups.of(moments.mean, moments.covariance)
    return xp.run_compiled(
        _with_ridge, method, groups, moments.covariance, settings.epsilon, settings.iterations
    )


def whiten_groups_backward(
    xp: Namespace, settings: MethodSettings, groups: Groups, d_whitening: Array, saved: Any
) -> Array:
    """dG -> ``dS + dSᵀ``."""
    return xp.run_compiled(
        _backward_of_groups, METHODS[settings.method], groups, d_whitening, saved
    )


def differentiable_whitening(xp: Namespace, settings: MethodSettings, moments: Moments) -> Array:
    """G, for code whose other steps the framework differentiates by itself."""
    groups, solved = (
        Groups.of(moments.mean, moments.covariance),
        whiten_groups(xp, settings, moments),
    )
    # `+ 0` makes a new array: frameworks differ on a custom gradient that returns its input.
    return xp.with_gradient(
        lambda saved: saved[0] + 0,
        lambda d, saved: (whiten_groups_backward(xp, settings, groups, d, saved[1]) / 2,),
        (moments.covariance,),
        (solved.whitening, solved.saved),
    )


def whitening_of_estimate(
    xp: Namespace, settings: MethodSettings, groups: Groups, covariance: Array
) -> Array:
    """G for a padded stack of running covariances, with no second ridge."""
    method = METHODS[settings.method]
    return xp.run_compiled(_without_ridge, method, groups, covariance, settings.iterations)


def whitening_of_stack(xp: Namespace, settings: MethodSettings, covariance: Array) -> Array:
    """G for covariances of shape (..., g, g), with no ε."""
    return _run_method(xp, METHODS[settings.method], covariance, settings.iterations)[0].whitening


def _run_method(
    xp: Namespace, method: Method, covariance: Array, iterations: int
) -> tuple[Solved, Array | None]:
    """Solve groups of one size, and give the factor by which `rescue` raised each entry, if run."""
    finite, boost = xp.all(xp.isfinite(covariance), axis=(-2, -1), keepdims=True), None
    if method.needs_definite(iterations):
        # What a decomposition does with NaN depends on the framework, so it never sees one.
        covariance = xp.where(finite, covariance, xp.identity(covariance.shape[-1], covariance))
        only_multiplies = method.can_avoid_solvers and xp.avoids_eigh(covariance.shape[-1])
        covariance, boost = rescue(xp, covariance, only_multiplies and xp.has_slow_cholesky)
    whitening, saved = method.forward(xp, covariance, iterations)
    whitening = xp.where(finite, xp.cast(whitening, covariance.dtype), math.nan)
    return Solved(covariance, whitening, saved), boost


class _Parts(NamedTuple):
    """How a padded stack is given to a method.

    One that needs no definite matrix takes it whole, with zeros for padding, which change neither
    a trace nor the other features' results. Any other gets a smaller last group by itself.
    """

    xp: Namespace
    groups: Groups
    whole: bool

    def split(self, matrices: Array) -> tuple[Array, ...]:
        return (matrices,) if self.whole else self.groups.unpad(matrices)

    def join(self, parts: Sequence[Array]) -> Array:
        """Undo `split`. The padding is that of the identity."""
        xp = self.xp
        if not self._padded:
            return self.groups.pad(xp, parts)
        (matrices,) = parts
        return xp.where(
            self.groups.real(xp, matrices) > 0, matrices, xp.identity(self.groups.size, matrices)
        )

    def clear(self, part: Array) -> Array:
        """``part`` with zeros for any padding."""
        return part * self.groups.real(self.xp, part) if self._padded else part

    @property
    def _padded(self) -> bool:
        return self.whole and self.groups.features % self.groups.size > 0


def _with_ridge(
    xp: Namespace,
    method: Method,
    groups: Groups,
    covariance: Array,
    epsilon: float,
    iterations: int,
) -> Solved:
    parts = _Parts(xp, groups, whole=not method.needs_definite(iterations))
    covariances, whitenings, saved = [], [], []
    for part in parts.split(covariance):
        diagonal = parts.clear(xp.identity(part.shape[-1], part))
        ridged, slope = add_ridge(xp, part, diagonal, epsilon)
        solved, boost = _run_method(xp, method, ridged, iterations)
        covariances.append(solved.covariance)
        whitenings.append(solved.whitening)
        saved.append((solved.saved, slope if boost is None else boost * slope))
    return Solved(parts.join(covariances), parts.join(whitenings), tuple(saved))


def _backward_of_groups(
    xp: Namespace, method: Method, groups: Groups, d_whitening: Array, saved: Any
) -> Array:
    parts, gradients = _Parts(xp, groups, whole=len(saved) == 1), []
    for part, (method_saved, slope) in zip(parts.split(d_whitening), saved, strict=True):
        gradient = method.backward(xp, part, method_saved)
        gradients.append(slope * xp.cast(gradient + xp.matrix_transpose(gradient), part.dtype))
    return groups.pad(xp, gradients)


def _without_ridge(
    xp: Namespace, method: Method, groups: Groups, covariance: Array, iterations: int
) -> Array:
    parts = _Parts(xp, groups, whole=not method.needs_definite(iterations))
    solved = [
        _run_method(xp, method, parts.clear(part), iterations) for part in parts.split(covariance)
    ]
    return parts.join([each.whitening for each, _ in solved])
