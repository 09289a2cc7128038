"""Recovery folded into the whitening matrices, ``A = (W G)ᵀ``, so that it costs no extra pass.

``weight`` is None, a scale of shape (d,), or a coloring matrix of shape (d, d).
"""

from bwref._groups import Groups
from bwref._namespaces import Array, Namespace


def is_coloring(weight: Array | None) -> bool:
    return weight is not None and len(weight.shape) == 2


def fold(
    xp: Namespace, groups: Groups, slabs: Groups, whitening: Array, weight: Array | None
) -> Array:
    """``W G`` for each slab."""
    if is_coloring(weight):
        colored = xp.chain(_columns_by_group(xp, groups, weight), whitening)
        return _join_columns(xp, groups, colored)[None, ...]
    if weight is not None:
        whitening = groups.stack(xp, weight)[..., None] * whitening
    return groups.to_block_diagonal(xp, whitening, slabs)


def unfold(
    xp: Namespace,
    groups: Groups,
    slabs: Groups,
    d_folded: Array,
    whitening: Array,
    weight: Array | None,
) -> tuple[Array, Array | None]:
    """``d(W G)`` -> (dG, dW)."""
    if is_coloring(weight):
        d_colored = _columns_by_group(xp, groups, d_folded[0, ...])
        columns = _columns_by_group(xp, groups, weight)
        d_columns = xp.chain(d_colored, xp.matrix_transpose(whitening))
        d_whitening = xp.chain(xp.matrix_transpose(columns), d_colored)
        return d_whitening, _join_columns(xp, groups, d_columns)
    d_scaled = groups.from_block_diagonal(xp, d_folded, slabs)
    if weight is None:
        return d_scaled, None
    d_weight = groups.unstack(xp, xp.sum(d_scaled * whitening, axis=-1))
    return groups.stack(xp, weight)[..., None] * d_scaled, d_weight


def _columns_by_group(xp: Namespace, groups: Groups, matrix: Array) -> Array:
    """(d, d) -> (groups, d, g)."""
    return xp.permute_dims(groups.stack(xp, matrix), (1, 0, 2))


def _join_columns(xp: Namespace, groups: Groups, columns: Array) -> Array:
    return groups.unstack(xp, xp.permute_dims(columns, (1, 0, 2)))
