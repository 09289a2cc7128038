"""Which axes of an array hold the features, and its view as one row for each sample."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bwref._arrays.checks import check_axis, is_integer, refuse
from bwref._arrays.namespaces import Array, Namespace


def check_axes(axis: Any) -> tuple[int, ...]:
    axes = tuple(axis) if isinstance(axis, list | tuple) else (axis,)
    if not axes or not all(map(is_integer, axes)):
        raise refuse("axis", axis, "an integer or a tuple of integers")
    return tuple(map(int, axes))


class Layout(NamedTuple):
    """Adjacent feature axes of ``shape``, with ``trailing`` sample axes after them."""

    shape: tuple[int, ...]
    trailing: int = 0

    @classmethod
    def of(cls, shape: Sequence[Any], axis: Any) -> "Layout":
        shape, axes = tuple(shape), check_axes(axis)
        for each in axes:
            check_axis(each, shape)
        ordered = sorted(each % len(shape) for each in axes)
        first, last = ordered[0], ordered[-1]
        if ordered != list(range(first, last + 1)) or len(axes) == len(shape):
            allowed = f"distinct, adjacent axes that leave one for the samples in the shape {shape}"
            raise refuse("axis", axis, allowed)
        return cls(tuple(map(int, shape[first : last + 1])), len(shape) - 1 - last)

    @property
    def features(self) -> int:
        return math.prod(self.shape)

    def axes(self, ndim: int) -> range:
        return range(ndim - self.trailing - len(self.shape), ndim - self.trailing)

    def check(self, name: str, shape: Sequence[Any]) -> None:
        axes = self.axes(len(shape))
        # A graph may not know a length.
        lengths = zip(tuple(shape)[axes.start : axes.stop], self.shape, strict=False)
        if axes.start < 0 or any(found not in (None, needed) for found, needed in lengths):
            pattern = ", ".join(["...", *map(str, self.shape), *["any"] * self.trailing])
            raise ValueError(
                f"`{name}` must have {self.features} features, in the shape ({pattern}). "
                f"Received: {name}.shape={tuple(shape)}"
            )

    def replaced(self, shape: Sequence[Any], features: Sequence[Any]) -> tuple[Any, ...]:
        """``shape``, with other lengths in place of the feature axes."""
        axes = self.axes(len(shape))
        return (*shape[: axes.start], *features, *shape[axes.stop :])

    def rows(self, xp: Namespace, x: Array) -> Array:
        """``x`` as (samples, features)."""
        if self.trailing:
            x = xp.permute_dims(x, self._features_last(len(x.shape)))
        return xp.reshape(x, (-1, self.features))

    def map(
        self, xp: Namespace, function: Callable[[Array], Array], x: Array, result: "Layout"
    ) -> Array:
        """Run a function of `rows`, and lay out what it returns as ``result``."""
        x = xp.with_shape(x, self.replaced([None] * len(x.shape), self.shape))
        samples = self.replaced(xp.shape(x), ())
        y = xp.reshape(function(self.rows(xp, x)), (*samples, *result.shape))
        if not self.trailing:
            return y
        order = result._features_last(len(y.shape))
        return xp.permute_dims(y, tuple(order.index(axis) for axis in range(len(order))))

    def _features_last(self, ndim: int) -> tuple[int, ...]:
        return (*self.replaced(range(ndim), ()), *self.axes(ndim))
