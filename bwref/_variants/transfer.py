"""Giving one set of samples the mean and the covariance of another."""

import math
from typing import Any

import numpy as np

from bwref._arrays.checks import check_axis, check_count, check_number, refuse
from bwref._arrays.groups import Groups
from bwref._arrays.inputs import read
from bwref._arrays.namespaces import Array, Namespace
from bwref._batch.settings import Settings
from bwref._matrices.methods.itn import stretches_to_converge
from bwref._matrices.moments import Moments, divisor
from bwref._matrices.solve import differentiable_whitening
from bwref._variants.examples import MeasuredExamples, Planes, transform

_CHOLESKY = Settings(method="cholesky", epsilon=2.0**-44)
"""For correlation matrices. Its ridge keeps float64's rounding out of a singular style's root."""

_SMALLEST_UNIT = 1e-10
"""The share of the largest deviation below which features count alike in choosing the rotation."""


def transfer(
    content: Any,
    style: Any,
    *,
    axis: int = -1,
    epsilon: float | tuple[float, float] = 0.0,
    ddof: int = 1,
    strength: float = 1.0,
    center: bool = True,
) -> Any:
    """Whiten ``content``, and color it as ``style``: WCT for styles, and CORAL for domains.

    ``y = Σ_style^(1/2) Σ_content^(-1/2) (x − mean_content) + mean_style``. Every framework can
    differentiate it, and it is finite for singular or one-pixel inputs.

    Pass one image at a time. To restyle a region, index it out first. The features may have any
    units. Without ``epsilon``, one that is constant up to rounding is left out, with no gradient.

    PytorchWCT has ``epsilon=(1, 0)``, and its α is ``strength``. It also drops directions whose
    variance is below 1e-5, which ``epsilon`` only damps. CORAL in the adapt library has
    ``epsilon=1e-5, center=False``.

    Args:
        content: An array of rank 2 or more. Every position on the other axes is a sample.
        style: Likewise, with the same features and any number of samples but none.
        axis: The feature axis of both.
        epsilon: What is added to the covariances' diagonals: one number, or the content's and
            then the style's.
        ddof: Covariances are divided by the number of samples less this.
        strength: The result is this share of ``y``, and the rest of ``content``.
        center: If false, no mean is removed or added, as in some forms of CORAL.

    Returns:
        An array of the shape, library, device and floating-point dtype of ``content``.

    Example:
        >>> content, style = np.random.default_rng(0).normal(size=(2, 100, 2))
        >>> style = style @ [[2.0, 1.0], [0.0, 1.0]] + 5
        >>> np.allclose(np.cov(transfer(content, style).T), np.cov(style.T))
        True
    """
    given = read("content", content)
    xp, features, target = (
        given.xp,
        check_axis(axis, given.array.shape),
        given.adopt("style", style),
    )
    if check_axis(axis, target.shape) != features or 0 in tuple(target.shape):
        allowed = f"of length {features} along axis {axis}, as `content` is, and not empty"
        raise refuse("style.shape", tuple(target.shape), allowed)
    pair = epsilon if isinstance(epsilon, list | tuple) else (epsilon, epsilon)
    if len(pair) != 2:
        raise refuse("epsilon", epsilon, "one number, or the content's and the style's")
    of_content, of_style = (check_number("epsilon", x) for x in pair)
    groups, ddof = _CHOLESKY.groups_of(features), check_count("ddof", ddof, 0)
    strength = check_number("strength", strength, "a number from 0 to 1", most=1)

    def run(x: Array, target: Array) -> tuple[Array, None]:
        planes, examples, source = _measured(xp, x, axis, groups, ddof)
        aim = _measured(xp, target, axis, groups, ddof)[2]
        matrix = xp.multi_dot(_roots(xp, aim, of_style)[0], _roots(xp, source, of_content)[1])
        matrix = strength * matrix + (1 - strength) * xp.identity(features, x)
        shift = strength * aim.mean + (1 - strength) * source.mean
        shift = shift if center else transform(xp, groups, matrix, source.mean)
        return planes.restore(examples.map(matrix, shift))[0, ...], None

    return given.result(xp.run_step(run, given.array, target)[0])


def _measured(
    xp: Namespace, x: Array, axis: int, groups: Groups, ddof: int
) -> tuple[Planes, MeasuredExamples, Moments]:
    """All of ``x`` as one example."""
    planes = Planes(xp, batch := x[None, ...], axis % len(x.shape) + 1)
    examples = MeasuredExamples(xp, planes.flatten(batch), groups)
    count, mean, covariance = examples.moments.joined()
    scale = count / divisor(xp, count - ddof)
    return planes, examples, Moments(count, mean, scale[..., None, None] * covariance)


def _roots(xp: Namespace, moments: Moments, epsilon: float) -> tuple[Array, Array]:
    """``Σ^(1/2)`` and ``Σ^(-1/2)``, with zeros for constant features.

    An eigensolver would lose the small features beside the large ones. So the correlation matrix
    is whitened, and a rotation makes that symmetric. Any rotation keeps the result white.
    """
    identity = xp.identity(moments.covariance.shape[-1], moments.covariance)
    covariance = moments.covariance + epsilon * identity
    variances = xp.diagonal(covariance)[..., None, :]
    spacing = 0 if epsilon else max(xp.epsilon(covariance), 64 * 2.0**-52)
    constant = variances <= (spacing * moments.mean[..., None, None, :]) ** 2
    varies = xp.cast(~constant, covariance.dtype)
    deviations = xp.sqrt(xp.where(constant, 1.0, variances))
    gains = varies / deviations
    correlation = covariance * gains * xp.matrix_transpose(gains) + (1 - varies) * identity
    whitening = differentiable_whitening(xp, _CHOLESKY, moments._replace(covariance=correlation))
    # G R is a square root, and is zero where R is, however large the ridge has made G there.
    root = xp.multi_dot(whitening, correlation)

    largest = xp.stop_gradient(xp.max(varies * deviations, axis=-1, keepdims=True))
    units = xp.where(constant, 1.0, deviations / divisor(xp, largest))
    units = xp.where(units > _SMALLEST_UNIT, units, _SMALLEST_UNIT)
    rotation = _rotation(xp, root * units, whitening / units)
    coloring = xp.multi_dot(xp.matrix_transpose(root * varies * deviations), rotation)
    return coloring, xp.multi_dot(xp.matrix_transpose(rotation), whitening * gains)


def _rotation(xp: Namespace, root: Array, inverse: Array) -> Array:
    """The orthogonal Q that makes ``Qᵀ root`` symmetric. No column of ``root`` is longer than 1.

    It is the limit of the Newton–Schulz iteration ``X ← X (3 − Xᵀ X) / 2``, whose rounding errors
    in each column are small beside that column. The norm of the inverse sets the number of steps.
    """
    size, rounding = root.shape[-1], xp.epsilon(root)
    # The ridge bounds that norm. Its value, where that can be read, saves most of the steps.
    bound = 1 / (_SMALLEST_UNIT * math.sqrt(rounding))
    norm = xp.stop_gradient(xp.sqrt(xp.sum(inverse * inverse)))
    if isinstance(norm, np.ndarray | np.generic) or xp.is_plain(norm):
        bound = min(bound, float(norm))
    # A step stretched by 1.3 lifts a small singular value 1.95 times. With more, the large ones
    # would not settle, and would amplify the rounding errors of the gradient.
    lifts = math.ceil(math.log(8 * math.sqrt(size) * bound, 1.95))
    x, identity = root / math.sqrt(size), xp.identity(size, root)
    for stretch in [1.3] * lifts + stretches_to_converge(0.1, max(rounding, 1e-15)):
        square = xp.multi_dot(xp.matrix_transpose(x), x)
        x = xp.multi_dot(x, 1.5 * stretch * identity - 0.5 * stretch**3 * square)
    return x
