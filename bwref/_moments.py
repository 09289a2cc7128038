"""The mean and covariance of a batch, over its kept samples and across replicas."""

from collections.abc import Callable
from typing import NamedTuple

from bwref._groups import Groups
from bwref._namespaces import Array, namespace_of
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

    Example:
        >>> import bwref
        >>> count, mean, covariance = bwref.moments([[0], [2]]).merge(bwref.moments([[4], [6]]))
        >>> float(count), mean.tolist(), covariance.tolist()
        (4.0, [3.0], [[[5.0]]])
    """

    count: Array
    mean: Array
    covariance: Array

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both batches together, by the stable update of Chan, Golub and LeVeque."""
        xp = namespace_of(self.mean)
        if tuple(other.covariance.shape) != tuple(self.covariance.shape) or (
            other.mean.shape != self.mean.shape
        ):
            raise ValueError(
                "Only moments of the same features and groups can be merged. Received: means of "
                f"shapes {tuple(self.mean.shape)} and {tuple(other.mean.shape)}, covariances of "
                f"shapes {tuple(self.covariance.shape)} and {tuple(other.covariance.shape)}"
            )
        count = self.count + other.count
        share = other.count / xp.where(count > 0, count, 1.0)
        change = other.mean - self.mean
        apart = Groups(change.shape[0], self.covariance.shape[-1]).stack(xp, change)
        own = self.covariance + share * apart[:, :, None] * apart[:, None, :]
        covariance = (1 - share) * own + share * other.covariance
        return Moments(count, self.mean + share * change, covariance)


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
    pivot, moments, centered = measure_from_pivot(samples, groups, products, x, mask, pool)
    return moments._replace(mean=pivot + moments.mean), centered


def measure_from_pivot(
    samples: Samples,
    groups: Groups,
    products: Products,
    x: Array,
    mask: Array | None = None,
    pool: Pool | None = None,
) -> tuple[Array, Moments, Operand]:
    """`measure` for ``x − pivot``, after the pivot. A large mean keeps more digits in two parts."""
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
    # Centring after the cut lets a framework overwrite each piece while it is in the cache.
    centered = products.subtract(products.arrange(x), pivot, mask)
    offset = average(products.total(centered))
    centered = products.subtract(centered, offset, mask, in_place=True)

    scatter = groups.from_block_diagonal(xp, products.outer(centered, centered), products.slabs)
    return pivot, Moments(count, offset, average(scatter)), centered
