"""The ways in which a run of features is laid out for its products."""

from collections.abc import Sequence
from dataclasses import dataclass

from bwref._arrays.namespaces import Array, Namespace
from bwref._passes.portable.precision import Precision
from bwref._passes.portable.samples import Samples

Term = tuple[Array, Array]


@dataclass(frozen=True)
class Piece:
    """``count`` adjacent slabs of ``width`` features that are multiplied in one call.

    Their matrices are a stack, except that a lone slab's may come without the stack's axis.
    """

    xp: Namespace
    samples: Samples
    precision: Precision
    count: int
    width: int

    def arrange(self, flat: Array) -> Array:
        """This piece's columns of the flat view -> (count, m, width), or (m, width) if alone."""
        xp, samples = self.xp, self.samples
        if not samples.features_last:
            flat = xp.permute_dims(flat, (0, 2, 1))
        if self.count == 1:
            return xp.reshape(flat, (samples.count, self.width))
        return xp.permute_dims(xp.reshape(flat, (samples.count, self.count, self.width)), (1, 0, 2))

    def flatten(self, arranged: Array) -> Array:
        xp, samples, columns = self.xp, self.samples, self.count * self.width
        if self.count > 1:
            arranged = xp.permute_dims(arranged, (1, 0, 2))
        if samples.features_last:
            return xp.reshape(arranged, (samples.count, columns))
        rows = xp.reshape(arranged, (samples.leading, samples.trailing, columns))
        return xp.permute_dims(rows, (0, 2, 1))

    def total(self, arranged: Array) -> Array:
        """Each feature's sum over the samples."""
        return self.xp.sum_rows(arranged)

    def broadcast(self, vectors: Array) -> Array:
        """One value per feature, shaped to broadcast with the arranged piece."""
        return vectors if self.count == 1 else vectors[:, None, :]

    def outer(self, a: Array, b: Array) -> Array:
        return self.xp.gram(a, b)

    def apply(self, terms: Sequence[Term], bias: Array | None) -> Array:
        """The flat view of ``Σ x A + bias``."""
        xp, precision = self.xp, self.precision
        bias = None if bias is None else self.broadcast(bias)
        if not precision.narrow:
            return self.flatten(xp.affine([self._factors(*term) for term in terms], bias))
        padded = self.count * self.width > self.samples.features
        if len(terms) == 1 and not padded:
            product = xp.product(*self._factors(*terms[0]))
            # Rounded and in the flat view, the result leaves the product's kernel finished.
            return self.flatten(precision.operand(product if bias is None else product + bias))
        # XLA writes each product out before it adds to it or cuts it, so it is rounded first.
        gain = precision.gain
        parts = [xp.product(*self._factors(x, a / gain)) for x, a in terms]
        first, *others = (precision.widen(precision.operand(part)) for part in parts)
        total = gain * sum(others, first)
        return self.flatten(total if bias is None else total + bias)

    def _factors(self, x: Array, matrices: Array) -> Term:
        return self.precision.factor(x), self.precision.factor(matrices)


class PlanesPiece(Piece):
    """Channels-first maps, multiplied example by example as they lie: (n, count, width, s)."""

    def arrange(self, flat: Array) -> Array:
        samples = self.samples
        return self.xp.reshape(flat, (samples.leading, self.count, self.width, samples.trailing))

    def flatten(self, arranged: Array) -> Array:
        samples, columns = self.samples, self.count * self.width
        return self.xp.reshape(arranged, (samples.leading, columns, samples.trailing))

    def total(self, arranged: Array) -> Array:
        # In two steps, each sum runs along memory.
        return self.xp.sum(self.xp.sum(arranged, axis=3), axis=(0, 1) if self.count == 1 else 0)

    def broadcast(self, vectors: Array) -> Array:
        if self.xp.engine != "graph":
            return vectors[..., None]
        # TensorFlow's own kernels are twice as fast when only the first axis is broadcast.
        return self.xp.broadcast_to(vectors[..., None], (*vectors.shape, self.samples.trailing))

    def outer(self, a: Array, b: Array) -> Array:
        xp = self.xp
        return xp.sum(xp.gram_of_rows(a, b), axis=(0, 1) if self.count == 1 else 0)

    def _factors(self, x: Array, matrices: Array) -> Term:
        return super()._factors(self.xp.matrix_transpose(matrices), x)


class ExamplesPiece(PlanesPiece):
    """`PlanesPiece` whose sums, vectors and matrices all keep the batch axis."""

    def total(self, arranged: Array) -> Array:
        return self.xp.sum(arranged, axis=3)

    def broadcast(self, vectors: Array) -> Array:
        return vectors[..., None]

    def outer(self, a: Array, b: Array) -> Array:
        return self.xp.gram_of_rows(a, b)


class DiagonalPiece(Piece):
    """Slabs of one feature, whose products are elementwise."""

    def arrange(self, flat: Array) -> Array:
        return flat

    def flatten(self, arranged: Array) -> Array:
        return arranged

    def total(self, arranged: Array) -> Array:
        total = self.samples.total(arranged)
        return total if self.count == 1 else total[:, None]

    def broadcast(self, vectors: Array) -> Array:
        return self.samples.broadcast(self.xp.reshape(vectors, (self.count,)))

    def outer(self, a: Array, b: Array) -> Array:
        return self.total(a * b)[..., None]

    def apply(self, terms: Sequence[Term], bias: Array | None) -> Array:
        total, *others = (x * self.broadcast(matrices) for x, matrices in terms)
        for other in others:
            total += other
        return total if bias is None else total + self.broadcast(bias)
