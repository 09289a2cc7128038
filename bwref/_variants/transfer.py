"""Giving one set of samples the mean and the covariance of another."""

from typing import Any

from bwref._arrays.checks import check_axis, check_count, check_number, refuse
from bwref._arrays.groups import Groups
from bwref._arrays.inputs import read_with_gradient
from bwref._arrays.namespaces import Array, Namespace
from bwref._batch.settings import Settings
from bwref._matrices.moments import Moments, divisor
from bwref._matrices.solve import solve_with_gradient
from bwref._variants.examples import Examples, Planes, transform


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
    differentiate it, TensorFlow included, and it is finite for singular or one-pixel inputs.

    Pass one image at a time. To restyle a region, index it out first. Without ``epsilon``, a
    constant feature is left out and gets no gradient.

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
    given, other = read_with_gradient("content", content), read_with_gradient("style", style)
    xp, features = given.xp, check_axis(axis, given.array.shape)
    if check_axis(axis, other.array.shape) != features or 0 in tuple(other.array.shape):
        allowed = f"of length {features} along axis {axis}, as `content` is, and not empty"
        raise refuse("style.shape", tuple(other.array.shape), allowed)
    pair = epsilon if isinstance(epsilon, list | tuple) else (epsilon, epsilon)
    if len(pair) != 2:
        raise refuse("epsilon", epsilon, "one number, or the content's and the style's")
    of_content, of_style = (Settings(method="zca", epsilon=each) for each in pair)
    groups, ddof = of_content.groups_of(features), check_count("ddof", ddof, 0)
    strength = check_number("strength", strength, "a number from 0 to 1", most=1)
    same = type(other.xp) is type(xp)
    target = (
        xp.cast(other.array, given.array.dtype) if same else xp.array_like(other.array, given.array)
    )

    def run(x: Array, target: Array) -> tuple[Array, None]:
        planes, examples, source = _measured(xp, x, axis, groups, ddof)
        aim = _measured(xp, target, axis, groups, ddof)[2]
        identity = xp.identity(features, x)
        # Σ G is the square root, and is zero where Σ is, however large the ridge has made G there.
        coloring = _inverse_root(xp, of_style, aim)
        whitening = _inverse_root(xp, of_content, source)
        matrix = xp.multi_dot(aim.covariance + of_style.epsilon * identity, coloring, whitening)
        matrix = strength * matrix + (1 - strength) * identity
        shift = strength * aim.mean + (1 - strength) * source.mean
        shift = shift if center else transform(xp, groups, matrix, source.mean)
        return planes.restore(examples.map(matrix, shift))[0, ...], None

    return given.result(xp.run_step(run, given.array, target)[0])


def _measured(
    xp: Namespace, x: Array, axis: int, groups: Groups, ddof: int
) -> tuple[Planes, Examples, Moments]:
    """All of ``x`` as one example."""
    planes = Planes(xp, batch := x[None, ...], axis % len(x.shape) + 1)
    examples = Examples(xp, planes.flatten(batch), groups)
    count, mean, covariance = examples.moments.joined()
    scale = count / divisor(xp, count - ddof)
    return planes, examples, Moments(count, mean, scale[..., None, None] * covariance)


def _inverse_root(xp: Namespace, settings: Settings, moments: Moments) -> Array:
    """With no ε, a constant feature's gain would be infinite, and so it is left out."""
    if settings.epsilon:
        return solve_with_gradient(xp, settings, moments)
    covariance = moments.covariance
    varies = xp.cast(xp.diagonal(covariance) > 0, covariance.dtype)
    kept = varies[..., :, None] * varies[..., None, :]
    covariance = kept * covariance + xp.diagonal_matrix(1 - varies)
    return kept * solve_with_gradient(xp, settings, moments._replace(covariance=covariance))
