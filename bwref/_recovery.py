"""The two recoveries of Algorithm 1, as steps of their own."""

import math
from typing import Any

from bwref._groups import Groups
from bwref._inputs import read
from bwref._namespaces import Array, Namespace
from bwref._products import Products
from bwref._samples import Samples
from bwref._settings import check_axis


def scale_shift(x: Any, gamma: Any, beta: Any = None, *, axis: int = -1) -> Array:
    """Recover each feature on its own: ``yₖ = γₖ xₖ + βₖ``.

    ``gamma`` and ``beta`` have shape (d,), for the d features along ``axis`` of ``x``.

    Example:
        >>> scale_shift([[1.0, 2.0]], [10.0, 100.0], [0.5, 0.5]).tolist()
        [[10.5, 200.5]]
    """
    return _recover(x, "gamma", gamma, 1, beta, axis)


def color(x: Any, matrix: Any, beta: Any = None, *, axis: int = -1) -> Array:
    """Recover by coloring (Siarohin et al., 2019): ``y = W x + β`` for each sample x.

    ``matrix`` has shape (d, d) and ``beta`` shape (d,), for the d features along ``axis``.

    Example:
        >>> color([[1.0, 2.0]], [[1.0, 0.0], [3.0, 1.0]]).tolist()
        [[1.0, 5.0]]
    """
    return _recover(x, "matrix", matrix, 2, beta, axis)


def color_each(xp: Namespace, x: Array, matrices: Array, shifts: Array, axis: int) -> Array:
    """Color example i of ``x`` by ``matrices[i]`` and ``shifts[i]``."""
    axes = range(len(x.shape))
    order = (*(other for other in axes if other != axes[axis]), axes[axis])
    x = xp.permute_dims(x, order)
    examples, *positions, features = shape = xp.shape(x)
    rows = xp.reshape(x, (examples, math.prod(positions), features))
    y = xp.reshape(rows @ xp.matrix_transpose(matrices) + shifts[:, None, :], shape)
    return xp.permute_dims(y, tuple(map(order.index, axes)))


def _recover(x: Any, name: str, weight: Any, rank: int, beta: Any, axis: int) -> Array:
    given = read("x", x)
    xp, features = given.xp, check_axis(axis, given.array.shape)
    weight = given.companion(name, weight, (features,) * rank)
    bias = None if beta is None else given.companion("beta", beta, (features,))
    samples = Samples(xp, given.array, axis)
    products = Products(samples, Groups(features, 1), dense=rank == 2)
    matrices = xp.matrix_transpose(xp.reshape(weight, products.slabs.shape))
    y = products.apply([(products.arrange(samples.flatten(given.array)), matrices)], bias)
    return given.result(samples.restore(y))
