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

_MIN_SLAB = 16
"""Products narrower than this cost as much as one this wide, so small groups share a slab."""


@dataclass(frozen=True)
class _Piece:
    """``count`` adjacent slabs of ``width`` features that are multiplied in one call.

    Their matrices are a stack, except that a lone slab's may come without the stack's axis.
    """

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
        return self.xp.gram(a, b)

    def apply(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        return self.xp.affine(terms, bias if bias is None or self.count == 1 else bias[:, None, :])


class _Planes(_Piece):
    """Channels-first maps, multiplied example by example as they lie: (n, count, width, s)."""

    def arrange(self, flat: Array) -> Array:
        samples = self.samples
        return self.xp.reshape(flat, (samples.leading, self.count, self.width, samples.trailing))

    def flatten(self, arranged: Array) -> Array:
        samples, columns = self.samples, self.count * self.width
        return self.xp.reshape(arranged, (samples.leading, columns, samples.trailing))

    def outer(self, a: Array, b: Array) -> Array:
        xp = self.xp
        return xp.sum(xp.gram_of_rows(a, b), axis=(0, 1) if self.count == 1 else 0)

    def apply(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        terms = [(self.xp.matrix_transpose(matrices), x) for x, matrices in terms]
        return self.xp.affine(terms, None if bias is None else bias[..., None])


class _Diagonal(_Piece):
    """Slabs of one feature, whose products are elementwise."""

    def arrange(self, flat: Array) -> Array:
        return flat

    def flatten(self, arranged: Array) -> Array:
        return arranged

    def outer(self, a: Array, b: Array) -> Array:
        shape = (1, 1) if self.count == 1 else (self.count, 1, 1)
        return self.xp.reshape(self.samples.total(a * b), shape)

    def apply(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        def spread(stack: Array) -> Array:
            return self.samples.spread(self.xp.reshape(stack, (self.count,)))

        total, *others = (x * spread(matrices) for x, matrices in terms)
        for other in others:
            total += other
        return total if bias is None else total + spread(bias)


class Products:
    """Products between a batch and a stack of matrices, one for each of ``slabs``.

    ``dense`` asks for one slab of all the features, as coloring needs.
    """

    def __init__(self, samples: Samples, groups: Groups, *, dense: bool = False) -> None:
        self.xp = xp = samples.xp
        kind, self.slabs = _layout(samples, groups.features if dense else groups.size)
        width = self.slabs.size
        full, last = divmod(groups.features, width)
        counts = [1] * full if kind is _Piece and full <= xp.max_pieces else [full]
        self._pieces = [kind(xp, samples, count, width) for count in counts]
        if last:
            self._pieces.append(kind(xp, samples, 1, last))
        self._all_alone = counts[0] == 1

    def arrange(self, flat: Array) -> Operand:
        lengths = [piece.count * piece.width for piece in self._pieces]
        parts = self.xp.split(flat, lengths) if len(lengths) > 1 else [flat]
        return tuple(piece.arrange(part) for piece, part in zip(self._pieces, parts, strict=True))

    def outer(self, a: Operand, b: Operand) -> Array:
        """Each slab's ``aᵀ b``."""
        xp, width = self.xp, self.slabs.size
        parts = [piece.outer(*pair) for piece, *pair in zip(self._pieces, a, b, strict=True)]
        if self.slabs.features % width:
            parts[-1] = xp.pad_to(parts[-1], (width, width))
        if self._all_alone:
            return xp.stack(parts)
        return parts[0] if len(parts) == 1 else xp.concat([parts[0], parts[1][None, ...]], axis=0)

    def apply(self, terms: Sequence[tuple[Operand, Array]], bias: Array | None) -> Array:
        """The flat view of ``Σ x A + bias``, over the pairs (x, A) in ``terms``."""
        xp = self.xp
        dealt = [(x, self._deal(matrices)) for x, matrices in terms]
        biases = None if bias is None else self._deal(self.slabs.stack(xp, bias))
        results = [
            piece.flatten(piece.apply([(x[i], a[i]) for x, a in dealt], biases and biases[i]))
            for i, piece in enumerate(self._pieces)
        ]
        return results[0] if len(results) == 1 else xp.concat(results, axis=1)

    def _deal(self, stack: Array) -> list[Array]:
        """Each piece's share of the slabs' vectors or matrices, without padding."""
        last = self.slabs.features % self.slabs.size
        if self._all_alone:
            shares = list(self.xp.unstack(stack))
        else:
            shares = [stack[:-1, ...], stack[-1, ...]] if last else [stack]
        if last:
            shares[-1] = shares[-1][(slice(last),) * (len(stack.shape) - 1)]
        return shares


def _layout(samples: Samples, size: int) -> tuple[type[_Piece], Groups]:
    """The kind of piece and the slabs for groups of ``size``."""

    def slabs(least: int) -> Groups:
        return Groups(samples.features, min(samples.features, size * -(-least // size)))

    if size == 1:
        return _Diagonal, slabs(1)
    # Planes need no copy. But each example gets a product of its own, which must not outgrow it.
    narrow = slabs(_MIN_SLAB)
    if isinstance(samples.trailing, int) and samples.trailing >= narrow.size > 1:
        return _Planes, narrow
    return _Piece, slabs(max(_MIN_SLAB, samples.xp.min_cut))
