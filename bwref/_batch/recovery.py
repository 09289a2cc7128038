"""The recoveries W: as steps of their own, and combined with G so that they cost no pass.

A ``weight`` is None, a scale of shape (d,), a coloring matrix of shape (d, d), or a coloring for
each group, of shape (groups, g, g). In that stack, the padding of a smaller last group is ignored.
"""

from typing import Any

from bwref._arrays.checks import MAX_ENTRIES, check_axis, refuse
from bwref._arrays.groups import Groups
from bwref._arrays.inputs import read
from bwref._arrays.namespaces import Array, Namespace
from bwref._passes import select

RECOVERIES = ("scale_shift", "group_coloring", "coloring")


def scale_shift(x: Any, gamma: Any, beta: Any = None, *, axis: int = -1) -> Any:
    """Recover each feature on its own: ``yₖ = γₖ xₖ + βₖ``.

    ``gamma`` and ``beta`` have shape (d,), for the d features along ``axis`` of ``x``.

    Example:
        >>> scale_shift([[1.0, 2.0]], [10.0, 100.0], [0.5, 0.5]).tolist()
        [[10.5, 200.5]]
    """
    return _recover(x, "gamma", gamma, 1, beta, axis)


def color(x: Any, matrix: Any, beta: Any = None, *, axis: int = -1) -> Any:
    """Recover by coloring (Siarohin et al., 2019): ``y = W x + β`` for each sample x.

    ``matrix`` has shape (d, d) and ``beta`` shape (d,), for the d features along ``axis``.

    Example:
        >>> color([[1.0, 2.0]], [[1.0, 0.0], [3.0, 1.0]]).tolist()
        [[1.0, 5.0]]
    """
    return _recover(x, "matrix", matrix, 2, beta, axis)


def _recover(x: Any, name: str, weight: Any, rank: int, beta: Any, axis: int) -> Array:
    given = read("x", x)
    xp, features = given.xp, check_axis(axis, given.array.shape)
    weight = given.companion(name, weight, (features,) * rank)
    bias = None if beta is None else given.companion("beta", beta, (features,))
    groups = Groups(features, 1)
    blocks = blocks_of(groups, weight)
    passes = select(xp, given.array, axis, groups, blocks, weight, bias)
    held = passes.hold(given.array, None, None)
    return given.result(passes.apply(held, xp.reshape(weight, blocks.shape), bias))


def weight_shape(recovery: str, groups: Groups) -> tuple[int, ...]:
    """The shape of W for one of `RECOVERIES`. A coloring that is too large is refused."""
    features = groups.features
    if recovery == "scale_shift":
        return (features,)
    if recovery == "group_coloring":
        return groups.shape
    if features**2 > MAX_ENTRIES:
        allowed = f"'scale_shift' for {features} features: a coloring matrix may have at most"
        raise refuse("recovery", "coloring", f"{allowed} {MAX_ENTRIES:,} entries")
    return (features, features)


def scaling_weight(xp: Namespace, scales: Array, shape: tuple[int, ...]) -> Array:
    """The W of this shape that multiplies each feature by its scale."""
    if len(shape) == 3:
        scales = Groups(int(scales.shape[0]), shape[-1]).stack(xp, scales)
    return scales if len(shape) == 1 else xp.diagonal_matrix(scales)


def blocks_of(groups: Groups, weight: Array | None) -> Groups:
    """The diagonal blocks of ``W G``: a full coloring joins all groups into one."""
    return groups.whole if weight is not None and len(weight.shape) == 2 else groups


def combine(xp: Namespace, groups: Groups, whitening: Array, weight: Array | None) -> Array:
    """``W G``, as a stack of `blocks_of`."""
    if weight is None:
        return whitening
    if len(weight.shape) == 1:
        return groups.stack(xp, weight)[..., None] * whitening
    if len(weight.shape) == 3:
        return xp.multi_dot(_without_padding(xp, groups, weight), whitening)
    colored = xp.multi_dot(_columns_by_group(xp, groups, weight), whitening)
    return _join_columns(xp, groups, colored)[None, ...]


def combine_backward(
    xp: Namespace, groups: Groups, d_combined: Array, whitening: Array, weight: Array | None
) -> tuple[Array, Array | None]:
    """``d(W G)`` -> (dG, dW)."""
    if weight is None:
        return d_combined, None
    if len(weight.shape) == 1:
        d_weight = groups.unstack(xp, xp.sum(d_combined * whitening, axis=-1))
        return groups.stack(xp, weight)[..., None] * d_combined, d_weight
    if len(weight.shape) == 3:
        transposed = xp.matrix_transpose(_without_padding(xp, groups, weight))
        d_weight = xp.multi_dot(d_combined, xp.matrix_transpose(whitening))
        return xp.multi_dot(transposed, d_combined), _without_padding(xp, groups, d_weight)
    d_colored = _columns_by_group(xp, groups, d_combined[0, ...])
    d_columns = xp.multi_dot(d_colored, xp.matrix_transpose(whitening))
    columns = _columns_by_group(xp, groups, weight)
    d_whitening = xp.multi_dot(xp.matrix_transpose(columns), d_colored)
    return d_whitening, _join_columns(xp, groups, d_columns)


def matching_recovery(
    xp: Namespace, mean: Array, whitening: Array, gain: Array, offset: Array
) -> tuple[Array, Array]:
    """Each group's coloring W, and the shift b, with ``W G (x − mean) + b = gain ∘ x + offset``."""
    groups = Groups.of(mean, whitening)
    blocks = groups.stack(xp, gain)[..., None] * xp.linalg.inv(whitening)
    return blocks, gain * mean + offset


def _without_padding(xp: Namespace, groups: Groups, matrices: Array) -> Array:
    return matrices * groups.real(xp, matrices) if groups.features % groups.size else matrices


def _columns_by_group(xp: Namespace, groups: Groups, matrix: Array) -> Array:
    """(d, d) -> (groups, d, g)."""
    return xp.permute_dims(groups.stack(xp, matrix), (1, 0, 2))


def _join_columns(xp: Namespace, groups: Groups, columns: Array) -> Array:
    return groups.unstack(xp, xp.permute_dims(columns, (1, 0, 2)))
