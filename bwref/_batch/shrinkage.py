"""Shrinkage: drawing a batch's correlations towards zero, by how few samples it has.

With few samples, correlations are mostly chance. Training would whiten that chance away, and
inference has none to whiten, so the two would disagree. Shrunk, whitening turns into batch norm.
"""

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace

_SAMPLES_PER_FEATURE = 4
"""With this many for each feature of a group, ``"auto"`` keeps half of each correlation."""

_FEW_SAMPLES = 8.0
"""Below this, batch norm itself differs much between training and inference, so less is kept."""


def kept_share(xp: Namespace, samples: Array, size: Array | int) -> Array:
    """What ``"auto"`` keeps of each correlation: ``m / (m + 4 g)``, and less if m is below 8."""
    squared = samples * samples
    at_least_few = xp.where(samples > _FEW_SAMPLES, samples, _FEW_SAMPLES)
    return squared / (squared + _SAMPLES_PER_FEATURE * size * at_least_few)


def shrunk(
    xp: Namespace, shrinkage: float | str | None, groups: Groups, samples: Array, matrices: Array
) -> Array:
    """The groups' covariances, with every entry off the diagonal multiplied by the kept share.

    That map is its own transpose, so it also takes their gradients back.
    """
    if not shrinkage or groups.size == 1:
        return matrices
    identity = xp.identity(groups.size, matrices)
    kept: Array | float
    if isinstance(shrinkage, str):
        size: Array | int = groups.size
        if groups.features % groups.size:  # A smaller last group goes by its own size.
            size = xp.sum(groups.real(xp, matrices) * identity, axis=(-2, -1), keepdims=True)
        kept = kept_share(xp, samples, size)
    else:
        kept = 1 - shrinkage
    return matrices * (identity + kept * (1 - identity))
