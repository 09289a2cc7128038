"""Instance whitening: each example's features, over its own positions."""

import warnings
from collections.abc import Sequence
from typing import Any

from bwref._arrays.inputs import read
from bwref._arrays.namespaces import Array, Namespace
from bwref._batch.recovery import combine
from bwref._batch.running import check_variables
from bwref._batch.settings import (
    DEFAULT_METHOD,
    Settings,
    check_mask,
    static_samples,
    too_few_samples,
)
from bwref._matrices.solve import differentiable_whitening
from bwref._variants.examples import MeasuredExamples, Planes


def instance_whiten(
    x: Any,
    method: str = DEFAULT_METHOD,
    *,
    axis: int = -1,
    group_size: int | None = 16,
    epsilon: float = 1e-5,
    iterations: int = 5,
) -> Any:
    """`whiten` each example by itself, so that its positions are the samples.

    The first axis counts the examples, and the other arguments are as for `whiten`.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(3, 8, 8, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> pixels = instance_whiten(x, "zca")[0].reshape(64, 2)
        >>> np.allclose(pixels.T @ pixels / 64, np.eye(2), atol=1e-3)
        True
    """
    given = read("x", x)
    settings = Settings(method, axis, group_size, epsilon, iterations)
    y = whiten(given.xp, settings, given.array)
    if message := warning(settings, given.array.shape):
        warnings.warn(message, stacklevel=2)
    return given.result(y)


def whiten(
    xp: Namespace,
    settings: Settings,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
) -> Array:
    """The arguments are as for a batch's step, and the weight is a scale."""
    check_mask(settings, x, mask)
    check_variables(groups := settings.groups(x.shape), weight, bias)

    def run(x: Array, weight: Array | None, bias: Array | None, mask: Array | None) -> Any:
        planes = Planes(xp, x, settings.axis)
        examples = MeasuredExamples(xp, planes.flatten(x), groups, planes.flatten_mask(mask))
        whitening = differentiable_whitening(xp, settings, examples.moments.joined())
        shifts = None if bias is None else xp.broadcast_to(bias, (planes.examples, groups.features))
        return planes.restore(examples.map(combine(xp, groups, whitening, weight), shifts)), None

    y: Array = xp.run_step(run, x, weight, bias, mask)[0]
    return y


def warning(settings: Settings, shape: Sequence[Any]) -> str | None:
    """What to say if one example has too few positions."""
    (count, known), size = static_samples(settings, (1, *shape[1:])), settings.groups(shape).size
    if known and count == 1:
        return "An example with one position has no variance, so instance whitening erases it."
    if not (known and 0 < count <= too_few_samples(settings, size)):
        return None
    return (
        f"An example of {count} positions cannot whiten groups of {size} features: its covariance "
        "is singular. Use a smaller `group_size`, well below the number of positions."
    )
