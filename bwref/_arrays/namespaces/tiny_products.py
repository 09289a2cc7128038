"""Products of small matrices in the form that XLA needs the fewest kernels for, on a GPU.

There each product is a kernel, and so is most of what lies between two products. Written as a sum
of entrywise products, it shares one kernel with those neighbours and with other such sums.
"""

import math
from collections.abc import Sequence

from bwref._arrays.namespaces.protocols import Array, Namespace

_MOST_MULTIPLICATIONS = 2**23
"""A large GPU reads the factors of so many from its cache in about the time of one launch."""


def is_tiny(matrices: Sequence[Array]) -> bool:
    """Whether the products of these stacks would take less time than launching them."""
    shapes = [tuple(x.shape) for x in matrices]
    return all(isinstance(n, int) for shape in shapes for n in shape) and all(
        math.prod(shape) * max(shape[-2:]) <= _MOST_MULTIPLICATIONS for shape in shapes
    )


def product_by_sum(xp: Namespace, a: Array, b: Array) -> Array:
    """``a b``, in the factors' full precision."""
    return xp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)
