"""The numbers of `convert`: what a whitening layer starts with, in a batch norm's place."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bwref._arrays.checks import check_choice, check_count, listing
from bwref._arrays.namespaces import namespace_of
from bwref._batch.recovery import matching_recovery
from bwref._batch.shrinkage import kept_share
from bwref._matrices.moments import Moments
from bwref._tools import pooling
from bwref._tools.adapter import Adapter
from bwref._tools.views import NormView

USUAL_BATCH_SIZE = 32
"""What `convert` assumes if it is not told the batch size of training. It is Keras's default."""

_NEEDED_TO_KEEP = ("center", "scale", "affine", "bias", "track_running_stats")
"""The arguments of Keras's and PyTorch's layers without which the predictions cannot stay."""


def with_recovery(to: str, data: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The new layers' arguments, with the recovery that `convert` chooses if none is given."""
    check_choice("to", to, ("batch", "instance", "group", "switchable"))
    if to != "batch" and "recovery" in arguments:
        raise ValueError(
            f"{to.title()}Whitening has no `recovery`, and cannot keep the predictions"
        )
    can_keep = to == "batch" and all(arguments.get(name, True) for name in _NEEDED_TO_KEEP)
    default = {"recovery": "group_coloring"} if can_keep and data is not None else {}
    return {**default, **arguments}


def checked_batch_size(batch_size: Any) -> int | None:
    return None if batch_size is None else check_count("batch_size", batch_size, 1)


def colors(arguments: Mapping[str, Any]) -> bool:
    """Whether layers with these arguments learn matrices, which can undo their whitening."""
    return arguments.get("recovery") in ("group_coloring", "coloring")


def start_uncorrelated(old: NormView, new: NormView) -> None:
    """Give ``new`` the old means and variances."""
    mean, variances = old.mean(), old.second_moments()[:, None, None]
    covariance = old.groups.to_block_diagonal(namespace_of(mean), variances, new.groups)
    new.store(Moments(np.ones(()), mean, covariance))


def learn_statistics(
    adapter: Adapter,
    norms: Mapping[str, Any],
    batches: Iterable[Any],
    batch_size: int | None,
    successors: Mapping[str, Any] | None = None,
) -> None:
    """Give the new layers the statistics of ``batches``, for training on ``batch_size`` examples.

    Either the adapter has the new model, and ``norms`` are its new layers. Or it has the old model
    with its batch norms, and their ``successors`` also get the colorings that make them equal.
    """
    size = batch_size or USUAL_BATCH_SIZE
    pooled = pooling.collect(adapter, norms, batches, successors, size)
    if unseen := [path for path in norms if path not in pooled]:
        raise ValueError(
            f"No sample of `data` reached {listing(unseen)}. Leave them out with "
            f"`{adapter.selector}`."
        )
    for path, norm in norms.items():
        layer = successors[path] if successors else norm
        if successors and batch_size is None and layer.shrinkage is None:
            _fix_shrinkage(adapter.view(layer), pooled[path].samples(size))
        pooled[path].store(new := adapter.view(layer), size)
        if successors:
            _color_as(adapter.view(norm), new)


def _fix_shrinkage(new: NormView, samples: float) -> None:
    """Turn a shrinkage of "auto" into the number that it is for batches of ``samples``.

    A coloring undoes one G. With "auto", training on any other batch size would have another, and
    so would start far from the model's predictions.
    """
    if new.settings.shrinkage == "auto":
        count = np.asarray(samples)
        new.layer.shrinkage = 1 - float(kept_share(namespace_of(count), count, new.groups.size))


def _color_as(old: NormView, new: NormView) -> None:
    """Set the recovery that undoes the new layer's whitening, and then does what the old did."""
    (gamma, beta), mean = old.recovery(), new.mean()
    scale = gamma * old.whitening().ravel()
    offset = beta - scale * old.mean()
    xp = namespace_of(mean)
    coloring, shift = matching_recovery(xp, mean, new.whitening(), scale, offset)
    if len(new.variables.weight.shape) == 2:
        coloring = new.groups.to_block_diagonal(xp, coloring, new.groups.whole)[0, ...]
    new.write(new.variables.weight, np.asarray(coloring))
    new.write(new.variables.bias, np.asarray(shift))
