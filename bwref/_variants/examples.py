"""Each example's own moments, and a map of each example, as two differentiable steps.

Between them a variant does what it likes with the small matrices. Together their backward passes
are the same products as a batch's, with ``input_gradient`` cut into its two terms.
"""

import math
from typing import Any

from bwref._arrays.checks import refuse
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._batch.step import gradient_offset
from bwref._matrices.moments import SplitMoments, divisor
from bwref._passes import for_examples


class Planes:
    """Batches like ``x`` as (examples, features, positions)."""

    def __init__(self, xp: Namespace, x: Array, axis: int) -> None:
        rank = len(x.shape)
        if axis % rank == 0:
            raise refuse("axis", axis, "another axis than the first, which counts the examples")
        self._xp, self._order = (
            xp,
            (0, axis % rank, *(i for i in range(1, rank) if i != axis % rank)),
        )
        shape = xp.shape(x)
        self._moved = tuple(shape[i] for i in self._order)
        self.examples, self.features = self._moved[0], int(self._moved[1])
        self.positions: Any = math.prod(self._moved[2:])

    def flatten(self, x: Array) -> Array:
        moved = self._xp.permute_dims(x, self._order)
        return self._xp.reshape(moved, (self.examples, self.features, self.positions))

    def restore(self, planes: Array) -> Array:
        back = tuple(map(self._order.index, range(len(self._order))))
        return self._xp.permute_dims(self._xp.reshape(planes, self._moved), back)

    def flatten_mask(self, mask: Array | None) -> Array | None:
        """A mask over the first few of the non-feature axes, as (examples, positions)."""
        if mask is None:
            return None
        xp, shape = self._xp, (self.examples, *self._moved[2:])
        return xp.reshape(xp.broadcast_leading(mask, shape), (self.examples, self.positions))


class MeasuredExamples:
    """A batch (n, d, s) and a mask (n, s), measured example by example.

    Attributes:
        moments: Their counts (n, 1), means (n, d), and covariances (n, groups, g, g).
    """

    def __init__(self, xp: Namespace, x: Array, groups: Groups, mask: Array | None = None) -> None:
        self._xp, self._x, self._groups = xp, x, groups
        self._passes = passes = for_examples(xp, x, groups)
        (size, pivot, offset, covariance), held = passes.measure(x, mask)
        self._saved = (held, divisor(xp, size))

        def backward(upstream: Array, saved: Any) -> tuple[Array]:
            (held, m), _, _ = saved
            d_covariance, d_mean = upstream[..., :-1], groups.unstack(xp, upstream[..., -1])
            symmetric = (d_covariance + xp.matrix_transpose(d_covariance)) / m[..., None, None]
            return (passes.input_gradient(held, None, symmetric, d_mean / m),)

        # A custom gradient has one output, so the mean goes beside the covariance.
        both = xp.with_gradient(
            lambda saved: xp.concat([saved[1], groups.stack(xp, saved[2])[..., None]], axis=-1),
            backward,
            (x,),
            (self._saved, covariance, offset),
        )
        self.moments = SplitMoments(size, pivot, groups.unstack(xp, both[..., -1]), both[..., :-1])

    def map(self, matrices: Array, shifts: Array | None = None) -> Array:
        """``M (x − mean) + shift``, with each example's own mean, matrices and shift."""
        xp, groups, passes = self._xp, self._groups, self._passes

        def backward(dy: Array, saved: Any) -> tuple[Array, ...]:
            (held, m), matrices, shifts = saved
            (total, kept, outer), held = passes.reduce(dy, held)
            offset = gradient_offset(xp, groups, kept / m, matrices)
            dx = passes.input_gradient(held, matrices, None, offset)
            return (dx, outer) if shifts is None else (dx, outer, total)

        return xp.with_gradient(
            lambda saved: passes.apply(saved[0][0], *saved[1:]),
            backward,
            tuple(x for x in (self._x, matrices, shifts) if x is not None),
            (self._saved, matrices, shifts),
        )


def transform(xp: Namespace, groups: Groups, matrices: Array, vectors: Array) -> Array:
    """``M v`` for each example's matrices and vector."""
    return groups.unstack(xp, xp.sum(matrices * groups.stack(xp, vectors)[..., None, :], axis=-1))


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
