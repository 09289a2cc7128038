"""Group whitening (Huang et al., 2021): each example's groups of channels, against each other.

The settings' ``group_size`` is unused. What is whitened together is the ``count`` groups, and every
position of every channel in a group is a sample of it.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bwref._arrays.checks import check_axis, check_count, refuse
from bwref._arrays.groups import Groups
from bwref._arrays.inputs import read
from bwref._arrays.namespaces import Array, Namespace
from bwref._batch.running import check_variables
from bwref._batch.settings import (
    Settings,
    check_mask,
    static_samples,
    too_few_samples,
)
from bwref._matrices.methods import METHODS
from bwref._variants import instance
from bwref._variants.examples import Planes


def group_whiten(
    x: Any,
    method: str = "itn",
    *,
    axis: int = -1,
    groups: int = 32,
    epsilon: float = 1e-5,
    iterations: int = 5,
) -> Any:
    """Group normalization that also decorrelates the groups, within each example.

    ``groups`` **counts** the groups of consecutive features, and whitening acts **between** them.
    That is unlike ``group_size`` elsewhere, which is the width of what is whitened together. It
    must divide the number of features, and if it is larger, each feature is a group.

    The other arguments are as for `instance_whiten`. With ``method="bn"`` it is group
    normalization.

    The authors' layer ignores its ε, so ``epsilon=0`` gives its numbers.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(3, 6, 50)).cumsum(axis=1)
        >>> rows = group_whiten(x, "zca", axis=1, groups=2)[0].reshape(2, 150)
        >>> np.allclose(rows @ rows.T / 150, np.eye(2), atol=1e-3)
        True
    """
    given = read("x", x)
    settings = Settings(method=method, axis=axis, epsilon=epsilon, iterations=iterations)
    y = whiten(given.xp, settings, groups, given.array)
    if message := warning(settings, groups, given.array.shape):
        warnings.warn(message, stacklevel=2)
    return given.result(y)


def checked_count(count: Any, features: int) -> int:
    """The number of groups, which is at most one for each feature."""
    count = min(check_count("groups", count, 1), features)
    if features % count:
        allowed = f"a divisor of the {features} features, such as {math.gcd(count, features)}"
        raise refuse("groups", count, allowed)
    return int(count)


def whiten(
    xp: Namespace,
    settings: Settings,
    count: int,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
) -> Array:
    """The other arguments are as for a batch's step, and the weight is a scale."""
    count = checked_count(count, features := check_axis(settings.axis, x.shape))
    check_mask(settings, x, mask)
    check_variables(Groups(features, 1), weight, bias)

    def run(x: Array, weight: Array | None, bias: Array | None, mask: Array | None) -> Any:
        planes, width = Planes(xp, x, settings.axis), features // count
        n, samples = planes.examples, width * planes.positions
        if (mask := planes.flatten_mask(mask)) is not None:
            repeated = xp.broadcast_to(mask[:, None, :], (n, width, planes.positions))
            mask = xp.reshape(repeated, (n, samples))
        rows = xp.reshape(planes.flatten(x), (n, count, samples))
        y = instance.whiten(xp, replace(settings, axis=1, group_size=None), rows, mask=mask)
        y, rank = planes.restore(y), len(x.shape)
        along = (features, *[1] * (rank - 1 - settings.axis % rank))
        if weight is not None:
            y = xp.cast(y, weight.dtype) * xp.reshape(weight, along)
        if bias is not None:
            y = xp.cast(y, bias.dtype) + xp.reshape(bias, along)
        return xp.cast(y, x.dtype), None

    y: Array = xp.run_step(run, x, weight, bias, mask)[0]
    return y


def warning(settings: Settings, count: int, shape: Sequence[Any]) -> str | None:
    """What to say if a group has too few values."""
    count = checked_count(count, features := check_axis(settings.axis, shape))
    positions, known = static_samples(settings, (1, *shape[1:]))
    samples = positions * features // count
    size = 1 if METHODS[settings.method].diagonal else count
    if not (known and 0 < samples <= too_few_samples(settings, size)):
        return None
    return (
        f"{count} groups of {samples} values each cannot be whitened against each other: their "
        "covariance is singular. Use fewer `groups`."
    )
