"""The mean and covariance of a batch, over its kept samples and across replicas."""

from collections.abc import Callable
from typing import NamedTuple

from bwref._groups import Groups
from bwref._namespaces import Array
from bwref._products import Operand, Products
from bwref._samples import Samples

Pool = Callable[..., tuple[Array, ...]]
"""Sums each of its arguments over all replicas, differentiably."""


class Moments(NamedTuple):
    """The first two moments of a batch.

    Attributes:
        count: The number of samples m, as a scalar array.
        mean: Shape (features,).
        covariance: ``xcᵀ xc / m`` of each group, with no ridge; shape (groups, g, g). A smaller
            last group is padded with zeros.
    """

    count: Array
    mean: Array
    covariance: Array


def divisor(samples: Samples, count: Array) -> Array:
    """``count``, or 1 for an empty batch, whose sums are all zero."""
    return samples.xp.where(count > 0, count, 1.0)


def measure(
    samples: Samples,
    groups: Groups,
    products: Products,
    x: Array,
    mask: Array | None = None,
    pool: Pool | None = None,
) -> tuple[Moments, Operand]:
    """The moments of the flat view ``x``, and the centred batch, zero where it is masked."""
    xp = samples.xp

    def average(total: Array) -> Array:
        return (pool(total)[0] if pool else total) / divisor(samples, count)

    # A mean near 1e6 is rounded by more than a small spread around it, so centre in two steps:
    # on a pivot near the data, then on the mean of what is left. A constant gives exactly zero.
    count = xp.scalar(samples.count, x) if mask is None else xp.sum(xp.cast(mask, x.dtype))
    if mask is None and pool is None:
        pivot = xp.first_row(xp.constant(x))
    else:
        total = samples.total(samples.keep(xp.constant(x), mask))
        count, total = pool(count, total) if pool else (count, total)
        pivot = total / divisor(samples, count)
    centered = samples.keep(x - samples.spread(pivot), mask)
    offset = average(samples.total(centered))
    centered -= samples.spread(offset)

    operand = products.arrange(samples.keep(centered, mask))
    scatter = groups.from_block_diagonal(xp, products.outer(operand, operand), products.slabs)
    return Moments(count, pivot + offset, average(scatter)), operand
