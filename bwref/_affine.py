"""The recovery that makes whitening equal to a given standardization."""

from bwref._groups import Groups
from bwref._namespaces import Array, Namespace


def matching_recovery(
    xp: Namespace, groups: Groups, mean: Array, whitening: Array, gain: Array, offset: Array
) -> tuple[Array, Array]:
    """The coloring W and shift b with ``W G (x − mean) + b = gain ∘ x + offset`` for every x."""
    blocks = groups.stack(xp, gain)[..., None] * xp.linalg.inv(whitening)
    whole = Groups(groups.features, groups.features)
    return groups.to_block_diagonal(xp, blocks, whole)[0, ...], gain * mean + offset
