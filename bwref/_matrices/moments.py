"""A batch's mean and covariance, and how those of several batches or replicas join."""

from typing import Any, NamedTuple

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._arrays.replicas import Replicas
from bwref._naming import published_as


@published_as("bwref.statistics")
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

    count: Any
    mean: Any
    covariance: Any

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
        share = other.count / divisor(xp, count)
        change = other.mean - self.mean
        apart = Groups.of(change, self.covariance).stack(xp, change)
        own = self.covariance + share * apart[:, :, None] * apart[:, None, :]
        covariance = (1 - share) * own + share * other.covariance
        return Moments(count, self.mean + share * change, covariance)


class SplitMoments(NamedTuple):
    """`Moments` whose mean is ``pivot + offset``: in two parts, a large mean keeps more digits."""

    size: Array  # the number of samples
    pivot: Array  # near the data
    offset: Array
    covariance: Array

    def joined(self) -> Moments:
        return Moments(self.size, self.pivot + self.offset, self.covariance)


def divisor(xp: Namespace, count: Array) -> Array:
    """``count``, or 1 for an empty batch, whose sums are all zero."""
    return xp.where(count > 0, count, xp.array_like(1.0, count))


def across_replicas(
    xp: Namespace, own: SplitMoments, replicas: Replicas
) -> tuple[SplitMoments, Array]:
    """The moments of all replicas' batches together, and their mean less this replica's."""
    count, total = replicas.sum(xp, own.size, own.size * xp.stop_gradient(own.pivot + own.offset))
    pivot, share = total / divisor(xp, count), own.size / divisor(xp, count)
    # Pivots are close to each other, so their difference is exact. An empty batch's means nothing.
    from_pivot = xp.where(own.size > 0, (own.pivot - pivot) + own.offset, 0.0)
    (offset,) = replicas.sum(xp, share * from_pivot)
    step = offset - from_pivot
    apart = Groups.of(step, own.covariance).stack(xp, step)
    (covariance,) = replicas.sum(
        xp, share * (own.covariance + apart[:, :, None] * apart[:, None, :])
    )
    return SplitMoments(count, pivot, offset, covariance), step
