"""Instance and group whitening for users' arrays."""

import warnings
from typing import Any

from bwref._arrays.inputs import read_with_gradient
from bwref._batch.defaults import DEFAULT_METHOD
from bwref._batch.settings import Settings
from bwref._variants import group, instance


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

    The first axis counts the examples, and the other arguments are as for `whiten`. TensorFlow's
    tensors are taken too, and every framework can differentiate the result.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(3, 8, 8, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> pixels = instance_whiten(x, "zca")[0].reshape(64, 2)
        >>> np.allclose(pixels.T @ pixels / 64, np.eye(2), atol=1e-3)
        True
    """
    given = read_with_gradient("x", x)
    settings = Settings(
        method=method, axis=axis, group_size=group_size, epsilon=epsilon, iterations=iterations
    )
    y = instance.whiten(given.xp, settings, given.array)
    if message := instance.warning(settings, given.array.shape):
        warnings.warn(message, stacklevel=2)
    return given.result(y)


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
    given = read_with_gradient("x", x)
    settings = Settings(method=method, axis=axis, epsilon=epsilon, iterations=iterations)
    y = group.whiten(given.xp, settings, groups, given.array)
    if message := group.warning(settings, groups, given.array.shape):
        warnings.warn(message, stacklevel=2)
    return given.result(y)
