"""A batch of any rank and feature axis, seen as samples of feature vectors."""

import math
from typing import Any

from bwref._arrays.namespaces import Array, Namespace


class Samples:
    """The flat view of arrays shaped like ``x``, which needs no copy.

    It is (m, d) when the features come last, and otherwise (n, d, s), with the axes before the
    feature axis merged into n and those after it into s.
    """

    def __init__(self, xp: Namespace, x: Array, axis: int) -> None:
        self.xp = xp
        self.shape = xp.shape(x)
        self.axis = axis % len(self.shape)
        self.features = int(self.shape[self.axis])
        self.leading: Any = math.prod(self.shape[: self.axis])
        self.trailing: Any = math.prod(self.shape[self.axis + 1 :])
        self.features_last = isinstance(self.trailing, int) and self.trailing == 1
        self.count: Any = self.leading * self.trailing
        """A Python integer if the shape is static, and otherwise a scalar array."""

    def first(self, flat: Array) -> Array:
        """The features of the first sample, or zeros if there is none."""
        return self.xp.first_row(flat)

    def number(self, mask: Array | None, like: Array) -> Array:
        """The number of kept samples, shaped to divide a `total`."""
        xp = self.xp
        return (
            xp.array_like(self.count, like) if mask is None else xp.sum(xp.cast(mask, like.dtype))
        )

    def per_matrix(self, number: Array) -> Array:
        """A `number`, shaped to divide a stack of matrices."""
        return number

    def flatten(self, x: Array) -> Array:
        return self.xp.reshape(x, self._flat_shape(self.features))

    def restore(self, flat: Array) -> Array:
        return self.xp.reshape(flat, self.shape)

    def flatten_mask(self, mask: Array | None) -> Array | None:
        """Lay out a mask over the first few of the non-feature axes to broadcast with the view."""
        if mask is None:
            return None
        xp, positions = self.xp, self.shape[: self.axis] + self.shape[self.axis + 1 :]
        return xp.reshape(xp.broadcast_leading(mask, positions), self._flat_shape(1))

    def keep(self, flat: Array, mask: Array | None) -> Array:
        """Zero the masked samples, which may hold NaN."""
        return flat if mask is None else self.xp.where(mask, flat, 0.0)

    def total(self, flat: Array) -> Array:
        """Each feature's sum over the samples."""
        return self.xp.sum_rows(flat) if self.features_last else self.xp.sum(flat, axis=(0, 2))

    def broadcast(self, vector: Array) -> Array:
        """One value per feature, shaped to broadcast with the view."""
        return vector if self.features_last else vector[:, None]

    def _flat_shape(self, width: int) -> tuple[Any, ...]:
        return (self.leading, width) if self.features_last else (self.leading, width, self.trailing)


class ExampleSamples(Samples):
    """`Samples` of a batch (n, d, s), in which each example is summed by itself."""

    def __init__(self, xp: Namespace, x: Array) -> None:
        super().__init__(xp, x, 1)
        self.features_last, self.count = False, self.trailing

    def first(self, flat: Array) -> Array:
        return self.total(flat[:, :, :1])

    def number(self, mask: Array | None, like: Array) -> Array:
        if mask is None:
            return self.xp.broadcast_to(super().number(None, like), (self.leading, 1))
        return self.total(self.xp.cast(mask, like.dtype))

    def per_matrix(self, number: Array) -> Array:
        return number[..., None, None]

    def total(self, flat: Array) -> Array:
        return self.xp.sum(flat, axis=2)
