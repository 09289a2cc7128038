"""The products that touch the activations, in a given layout."""

from collections.abc import Sequence
from dataclasses import replace

from bwref._arrays.namespaces import Array
from bwref._passes.portable.layouts import SlabLayout
from bwref._passes.portable.pieces import ExamplesPiece
from bwref._passes.portable.precision import Precision
from bwref._passes.portable.samples import Samples

Operand = tuple[Array, ...]
"""Activations as `Products.arrange` lays them out: one array per piece."""


class Products:
    """Products between a batch and a stack of matrices, one for each of ``slabs``."""

    def __init__(self, samples: Samples, precision: Precision, layout: SlabLayout) -> None:
        self.xp = xp = samples.xp
        kind, self.slabs, counts, self._last = layout
        width = self.slabs.size
        self._pieces = [kind(xp, samples, precision, count, width) for count in counts]
        if self._last:
            self._pieces.append(kind(xp, samples, precision, 1, self._last))
        self._all_alone = counts[0] == 1 and kind is not ExamplesPiece
        self._padding = sum(counts) * width + self._last - samples.features

    def arrange(self, flat: Array) -> Operand:
        if self._padding:
            rows, features, *positions = flat.shape
            flat = self.xp.pad_to(flat, (rows, features + self._padding, *positions))
        lengths = [piece.count * piece.width for piece in self._pieces]
        parts = self.xp.split(flat, lengths) if len(lengths) > 1 else [flat]
        return tuple(piece.arrange(part) for piece, part in zip(self._pieces, parts, strict=True))

    def total(self, operand: Operand) -> Array:
        """Each feature's sum over the samples."""
        parts = [piece.total(part) for piece, part in zip(self._pieces, operand, strict=True)]
        return self.slabs.unstack(self.xp, self._gather(parts))

    def subtract(
        self, operand: Operand, vector: Array, mask: Array | None, *, in_place: bool = False
    ) -> Operand:
        """``x − vector``, or zero where the flat ``mask`` is false."""
        xp, shares, results = self.xp, self._by_piece(self.slabs.stack(self.xp, vector)), []
        if mask is not None:
            mask = replace(self._pieces[0], count=1, width=1).arrange(mask)
        for piece, part, share in zip(self._pieces, operand, shares, strict=True):
            if in_place:
                part -= piece.broadcast(share)
            else:
                part = part - piece.broadcast(share)
            results.append(part if mask is None else xp.where(mask, part, 0.0))
        return tuple(results)

    def outer(self, a: Operand, b: Operand) -> Array:
        """Each slab's ``aᵀ b``."""
        return self._gather([p.outer(*pair) for p, *pair in zip(self._pieces, a, b, strict=True)])

    def apply(self, terms: Sequence[tuple[Operand, Array]], bias: Array | None) -> Array:
        """The flat view of ``Σ x A + bias``, over the pairs (x, A) in ``terms``."""
        xp = self.xp
        by_piece = [(x, self._by_piece(matrices)) for x, matrices in terms]
        biases = None if bias is None else self._by_piece(self.slabs.stack(xp, bias))
        results = [
            piece.apply([(x[i], a[i]) for x, a in by_piece], biases[i] if biases else None)
            for i, piece in enumerate(self._pieces)
        ]
        flat = results[0] if len(results) == 1 else xp.concat(results, axis=1)
        return flat[:, : self.slabs.features, ...] if self._padding else flat

    def _by_piece(self, stack: Array) -> list[Array]:
        """Split a stack with a vector or matrix for each slab into one part for each piece."""
        last = self._last
        if self._all_alone:
            shares = list(self.xp.unstack(stack))
        else:
            shares = [stack[:-1, ...], stack[-1, ...]] if last else [stack]
        if last:
            shares[-1] = shares[-1][(slice(last),) * (len(stack.shape) - 1)]
        return shares

    def _gather(self, shares: list[Array]) -> Array:
        """Undo `_by_piece`."""
        xp, width = self.xp, self.slabs.size
        if self._last:
            shares[-1] = xp.pad_to(shares[-1], (width,) * len(shares[-1].shape))
        if self._all_alone:
            return xp.stack(shares)
        full, *last = shares
        return xp.concat([full, last[0][None, ...]], axis=0) if last else full
