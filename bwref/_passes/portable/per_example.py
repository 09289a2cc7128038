"""An affine map of the features that differs from example to example."""

import math

from bwref._arrays.namespaces import Array, Namespace


def apply_per_example(xp: Namespace, x: Array, matrices: Array, shifts: Array, axis: int) -> Array:
    """``matrices[i] x + shifts[i]`` for each sample x of example i."""
    axes = range(len(x.shape))
    order = (*(other for other in axes if other != axes[axis]), axes[axis])
    x = xp.permute_dims(x, order)
    examples, *positions, features = shape = xp.shape(x)
    rows = xp.reshape(x, (examples, math.prod(positions), features))
    product = xp.product(rows, xp.matrix_transpose(matrices))  # may be wider than its factors
    y = xp.reshape(xp.cast(product + xp.cast(shifts, product.dtype)[:, None, :], x.dtype), shape)
    return xp.permute_dims(y, tuple(map(order.index, axes)))
