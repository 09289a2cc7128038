"""The products that touch the activations, and the layouts that make them fast.

Features are cut into slabs, each a whole number of groups, and each slab has one dense matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bwref._groups import Groups
from bwref._namespaces import Array, Namespace
from bwref._samples import Samples

Operand = tuple[Array, ...]
"""Activations as `Products.arrange` lays them out: one array per piece."""

MIN_SLAB = 16
"""Products narrower than this cost as much as one this wide, so small groups share a slab."""


@dataclass(frozen=True)
class _Piece:
    """``count`` adjacent slabs of ``width`` features that are multiplied in one call."""

    xp: Namespace
    samples: Samples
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

    def outer(self, a: Array, b: Array) -> Array:
        return self.xp.reshape(self.xp.gram(a, b), (self.count, self.width, self.width))

    def apply(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        if self.count == 1:
            terms = [(x, matrices[0, ...]) for x, matrices in terms]
            return self.xp.affine(terms, None if bias is None else bias[0, :])
        return self.xp.affine(terms, None if bias is None else bias[:, None, :])


class _Planes(_Piece):
    """Channels-first maps, multiplied example by example as they lie: (n, count, width, s)."""

    def arrange(self, flat: Array) -> Array:
        samples = self.samples
        return self.xp.reshape(flat, (samples.leading, self.count, self.width, samples.trailing))

    def flatten(self, arranged: Array) -> Array:
        samples, columns = self.samples, self.count * self.width
        return self.xp.reshape(arranged, (samples.leading, columns, samples.trailing))

    def outer(self, a: Array, b: Array) -> Array:
        return self.xp.sum(self.xp.product(a, self.xp.matrix_transpose(b)), axis=0)

    def apply(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        terms = [(self.xp.matrix_transpose(matrices), x) for x, matrices in terms]
        return self.xp.affine(terms, None if bias is None else bias[:, :, None])


class _Diagonal(_Piece):
    """Slabs of one feature, whose products are elementwise."""

    def arrange(self, flat: Array) -> Array:
        return flat

    def flatten(self, arranged: Array) -> Array:
        return arranged

    def outer(self, a: Array, b: Array) -> Array:
        return self.samples.total(a * b)[:, None, None]

    def apply(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        total, *others = (x * self.samples.spread(matrices[:, 0, 0]) for x, matrices in terms)
        for other in others:
            total += other
        return total if bias is None else total + self.samples.spread(bias[:, 0])


class Products:
    """Products between a batch and a stack of matrices, one for each of ``slabs``.

    ``dense`` asks for one slab of all the features, as coloring needs.
    """

    def __init__(self, samples: Samples, groups: Groups, *, dense: bool = False) -> None:
        self.xp = xp = samples.xp
        features = groups.features
        width = features if dense else groups.size
        if width > 1:
            width = min(features, width * -(-MIN_SLAB // width))
        self.slabs = Groups(features, width)

        full, last = divmod(features, width)
        kind: type[_Piece] = _Piece
        counts = [full]
        if width == 1:
            kind = _Diagonal
        elif not samples.features_last and _has_long_planes(samples, width):
            kind = _Planes
        elif full <= xp.max_pieces:
            counts = [1] * full
        self._pieces = [kind(xp, samples, count, width) for count in counts]
        if last:
            self._pieces.append(kind(xp, samples, 1, last))

    def arrange(self, flat: Array) -> Operand:
        lengths = [piece.count * piece.width for piece in self._pieces]
        parts = self.xp.split(flat, lengths) if len(lengths) > 1 else [flat]
        return tuple(piece.arrange(part) for piece, part in zip(self._pieces, parts, strict=True))

    def outer(self, a: Operand, b: Operand) -> Array:
        """Each slab's ``aᵀ b``."""
        width = self.slabs.size
        stacks = [
            self.xp.pad_to(piece.outer(left, right), (piece.count, width, width))
            for piece, left, right in zip(self._pieces, a, b, strict=True)
        ]
        return self._join(stacks, axis=0)

    def apply(self, terms: Sequence[tuple[Operand, Array]], bias: Array | None) -> Array:
        """The flat view of ``Σ x A + bias``, over the pairs (x, A) in ``terms``."""
        if bias is not None:
            bias = self.slabs.stack(self.xp, bias)
        results, start = [], 0
        for index, piece in enumerate(self._pieces):
            own, width = slice(start, start + piece.count), piece.width
            own_terms = [(x[index], matrices[own, :width, :width]) for x, matrices in terms]
            result = piece.apply(own_terms, None if bias is None else bias[own, :width])
            results.append(piece.flatten(result))
            start += piece.count
        return self._join(results, axis=1)

    def _join(self, parts: list[Array], axis: int) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis=axis)


def _has_long_planes(samples: Samples, width: int) -> bool:
    # Every example gets its own width × width product, which must not outgrow the example.
    return isinstance(samples.trailing, int) and samples.trailing >= width
