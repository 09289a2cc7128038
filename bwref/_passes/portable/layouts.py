"""The layouts that make the products fast, on a CPU and on an accelerator.

Very narrow products are slow, so adjacent groups are joined into *slabs*. A slab is multiplied by
one dense matrix, which has its groups' matrices on the diagonal. A *piece* is a run of slabs that
are multiplied in one call.
"""

from typing import NamedTuple

from bwref._arrays.groups import Groups
from bwref._passes.portable.pieces import DiagonalPiece, ExamplesPiece, Piece, PlanesPiece
from bwref._passes.portable.samples import Samples

_MIN_SLAB = 16
"""Products narrower than this cost as much as one this wide, so small groups share a slab."""

_MAX_DENSE = 256
"""Up to this width, a GPU multiplies a row in less time than it takes to move it."""


class SlabLayout(NamedTuple):
    kind: type[Piece]
    slabs: Groups
    counts: list[int]  # of the slabs in each piece
    last: int  # the width of a narrower last slab that is a piece of its own, or 0


class _Tuning(NamedTuple):
    min_cut: int  # the fewest features worth cutting out of each row for a product of their own
    max_pieces: int  # up to this many slabs are multiplied one by one rather than as a stack


_TUNINGS = {
    "eager": _Tuning(min_cut=1, max_pieces=1),
    # Cutting rows into parts of 16 features takes longer than the products that it saves. Without
    # oneDNN, a batched `aᵀ b` takes twice as long as its products one by one. The limit keeps the
    # graph, and the time to trace it, from growing with the number of groups.
    "graph": _Tuning(min_cut=32, max_pieces=32),
    "xla": _Tuning(min_cut=1, max_pieces=1),
}


def for_cpu(samples: Samples, size: int) -> SlabLayout:
    """Groups of ``size`` in the pieces that multiply fastest."""
    tuning = _TUNINGS[samples.xp.engine]
    kind, slabs = _least(samples, size)
    if kind is Piece:
        wide = _slabs(samples, size, max(_MIN_SLAB, tuning.min_cut))
        slabs = wide if wide.features // wide.size <= tuning.max_pieces else slabs
    full, last = divmod(slabs.features, slabs.size)
    apart = kind is Piece and full <= tuning.max_pieces
    return SlabLayout(kind, slabs, [1] * full if apart else [full], last)


def for_accelerator(samples: Samples, size: int) -> SlabLayout:
    """Groups of ``size`` in one piece, since every cut and join is a pass through memory."""
    kind, slabs = _least(samples, size)
    if kind is PlanesPiece and samples.xp.engine == "xla":
        kind = Piece
    if slabs.features % slabs.size and slabs.features <= _MAX_DENSE:
        kind, slabs = Piece, slabs.whole
    return SlabLayout(kind, slabs, [slabs.count], 0)


def for_examples(samples: Samples, size: int) -> SlabLayout:
    """One batched product over all examples and groups."""
    slabs = Groups(samples.features, size)
    return SlabLayout(ExamplesPiece, slabs, [slabs.count], 0)


def _least(samples: Samples, size: int) -> tuple[type[Piece], Groups]:
    """The kind of piece that needs the least copying, and its narrowest useful slabs."""
    if size == 1:
        return DiagonalPiece, _slabs(samples, 1, 1)
    # A `PlanesPiece` needs no copy of the batch, but its sums make one matrix for each example.
    # With fewer positions than features, all those matrices would be larger than the batch.
    slabs = _slabs(samples, size, _MIN_SLAB)
    planes = isinstance(samples.trailing, int) and samples.trailing >= slabs.size > 1
    return PlanesPiece if planes else Piece, slabs


def _slabs(samples: Samples, size: int, least: int) -> Groups:
    return Groups(samples.features, min(samples.features, size * -(-least // size)))
