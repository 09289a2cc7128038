"""Losses for learning features without labels."""

import sys
from collections.abc import Sequence
from typing import Any

from bwref.losses import _mse

__all__ = ["whitening_mse"]


def whitening_mse(
    views: Sequence[Any] | Any,
    *,
    slice_size: int | None = None,
    epsilon: float = 0.0,
    permutation: Any = None,
) -> Any:
    """W-MSE (Ermolov et al., 2021): how far apart an example's views are, once each is whitened.

    Each view's embeddings are whitened by Cholesky's method, so that they cannot collapse. The loss
    is ``2 − 2 cos`` between an example's views, averaged over the examples and all pairs of views.
    TensorFlow, JAX and PyTorch can differentiate it. It uses only the rows that it is given, so
    with many devices, average their losses as usual.

    The authors' code and lightly have a ``slice_size`` of 128 or 256, and a random ``permutation``.

    Args:
        views: Two or more arrays of shape (batch, features), or one array that stacks them.
        slice_size: Whiten runs of this many rows by themselves; by default, the whole batch. Rows
            that are left over are shared among the runs. Keep it at twice the features or more.
        epsilon: The covariance is shrunk to ``(1 − epsilon) Σ + epsilon I``.
        permutation: The order in which rows are cut into runs, or several orders to average over.
            By default it is the rows' own, which suits shuffled data.

    Returns:
        A scalar from 0 to 4, in float32 at least.

    Raises:
        ValueError: If the batch or ``slice_size`` has no more rows than there are features, so
            that some features could not count. In a graph that learns its batch size only when it
            runs, such a batch gives NaN, with a gradient of zero. An empty batch gives 0.

    Example:
        >>> import numpy as np
        >>> x, other = np.random.default_rng(0).normal(size=(2, 500, 4))
        >>> [round(float(whitening_mse([x, view]))) for view in (3 * x + 1, other)]
        [0, 2]
    """
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        from bwref.losses import _compiled

        return _compiled.whitening_mse(views, slice_size, epsilon, permutation)
    return _mse.loss(views, slice_size, epsilon, permutation, compiled=False)
