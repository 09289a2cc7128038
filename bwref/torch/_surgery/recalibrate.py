"""Running statistics from a pass over the data."""

from typing import Any

from torch import nn

from bwref._arrays.torch_private import BatchNorm
from bwref._tools import pooling
from bwref.torch._surgery import norms, tree
from bwref.torch._surgery.adapter import TorchAdapter
from bwref.torch._surgery.data import batches


def recalibrate(module: nn.Module, data: Any, *, batch_size: int = 256) -> None:
    """Replace each norm's running statistics by those of ``data``, taken with dropout off.

    This cures statistics that lag behind the weights, that come from other data, or that dropout
    before a norm has inflated. It covers batch norms, `BatchWhitening` and `SwitchableWhitening`.
    A frozen norm keeps its statistics, with a warning. That is one in ``eval()`` within a module
    that trains, or one whose ``track_running_stats`` has been turned off.

    It is one pass in bounded memory. Nothing else changes, and if it fails, nothing does.
    Correlations are shrunk as in the module's last steps of training, whatever ``batch_size`` is.

    A norm with an unknown ``forward`` is left alone, with a warning. To pass optional arguments,
    give a dict of their names, or ``((x, mask), y)``. Each process of a distributed job reads only
    its own ``data``.

    Args:
        module: It is changed in place.
        data: The inputs, preprocessed as at inference: a tensor or an array, a tuple or dict of
            them, a ``Dataset``, or batches such as a ``DataLoader``'s. Entries beyond those that
            ``forward`` requires are taken for labels, and a dict's go by name. Shuffle batches
            yourself; the rest is read in a fixed random order.
        batch_size: How many examples to run at a time, unless ``data`` is in batches already.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Dropout(0.5), BatchWhitening(1, eps=0))
        >>> recalibrate(model, torch.tensor([[1.0], [3.0], [5.0], [7.0]]))
        >>> model[1].running_mean.item(), round(model[1].running_covariance.item(), 3)
        (4.0, 5.0)
    """
    adapter = TorchAdapter(module)
    if not (found := running_norms(module)):
        raise ValueError(
            f"{adapter.label} has no norm with running statistics. "
            "Instance and group whitening keep none."
        )
    spared = {
        "they are frozen, or in `eval()` while the module trains": [
            path for path, norm in found.items() if norms.keeps_statistics(norm, module)
        ],
        "they have a `forward` of their own": [
            path for path, norm in found.items() if norms.has_own_forward(norm)
        ],
    }
    pooling.recalibrate(adapter, found, batches(module, data, batch_size), spared)


def running_norms(module: nn.Module) -> dict[str, Any]:
    """The norms that have running statistics, by their paths."""
    found = tree.find(module, BatchNorm)
    return {path: norm for path, norm in found.items() if norm.running_mean is not None}
