"""From batch norms to BatchWhitening, in a trained module."""

import copy
import inspect
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from bwref._arrays.checks import listing
from bwref._arrays.namespaces import namespace_of
from bwref._batch.recovery import scaling_weight
from bwref._tools import choosing, converting
from bwref._tools.affine import Affine
from bwref._tools.checking import Counterpart
from bwref.torch._family import GroupWhitening, InstanceWhitening, SwitchableWhitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import norms, restoring, tree
from bwref.torch._surgery.adapter import TorchAdapter, TorchReference
from bwref.torch._surgery.data import batches
from bwref.torch._surgery.norms import TorchNorm

_RANKS = {nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
_KINDS = {
    "batch": BatchWhitening,
    "instance": InstanceWhitening,
    "group": GroupWhitening,
    "switchable": SwitchableWhitening,
}
_FIXED = {"num_features", "axis", "device", "dtype"}


def convert(
    module: nn.Module,
    names: Iterable[str] | Callable[[Any], bool] | None = None,
    *,
    to: str = "batch",
    data: Any = None,
    batch_size: int | None = None,
    check: bool = True,
    **arguments: Any,
) -> Any:
    """A copy of a module with `BatchWhitening` in place of its batch norms.

    Each new module takes over the old one's eps, weight, bias, device, dtype, process group, and
    its flags ``training`` and ``requires_grad``. Its momentum is ``"auto"``, unless the old one's
    is 0. The original is not changed.

    With ``data``, **the predictions stay the same**, so fine-tuning starts from the module's
    accuracy. The new modules then have ``recovery="group_coloring"``, or ``"coloring"`` if that is
    given, which starts as ``diag(weight / √(variance + eps)) G⁻¹``. Without ``data``, or with
    ``recovery="scale_shift"``, ``affine=False``, ``bias=False`` or ``track_running_stats=False``,
    the copy computes another function, and needs training.

    Args:
        module: Any module that ``copy.deepcopy`` can copy.
        names: Which batch norms to replace: paths as ``named_modules`` gives them, ``"ends"`` for
            the first and the last, or a function from a batch norm to whether it is chosen. None
            means all but those that whitening would harm, which a warning lists: norms that follow
            dropout with no weights in between or only one ``Linear``, and frozen norms unless the
            predictions stay.
        to: ``"batch"``, or ``"instance"``, ``"group"`` or ``"switchable"`` for that whitening. Only
            the first can keep the predictions.
        data: Inputs, as for `recalibrate`, to set the new running statistics from. Without it
            they start from the old means and variances, with no correlations.
        batch_size: The batch size that the copy will train on, which the shrinkage of ``data``'s
            statistics depends on. Without it, 32 is assumed. Where the predictions stay, the
            shrinkage is then fixed at its value for 32, so that training starts from them on
            batches of any size.
        check: Whether to run both modules where the predictions are to stay, and refuse a copy
            that differs.
        **arguments: For the new modules. They override what is taken over.

    Limits:
        What was shared stays shared in the copy. One of timm's norms with an activation inside
        becomes a ``Sequential`` of ``norm``, ``drop`` and ``act``. Any other batch norm with a
        ``forward`` of its own, hooks or a parametrization is refused by name, and so is one that
        has been fused with another layer for quantization.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> model, x = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).eval(), torch.randn(99, 4)
        >>> new = convert(model, data=x, method="zca")
        >>> type(new[1]).__name__, torch.allclose(new(x), model(x), atol=1e-4)
        ('BatchWhitening', True)
    """
    adapter, batch_size = TorchAdapter(module), converting.checked_batch_size(batch_size)
    if fixed := _FIXED & set(arguments):
        raise ValueError(f"Each new module has the {min(fixed)} of the old, so it cannot be given")
    arguments = converting.with_recovery(to, data, arguments)
    keeps_predictions = data is not None and converting.colors(arguments)
    chosen = choosing.choose(adapter, names, keeps_predictions=keeps_predictions)
    # No whitening equals a norm that goes by each batch's statistics even at inference.
    by_batch = [path for path, x in chosen.items() if keeps_predictions and x.running_mean is None]

    memo: dict[int, Any] = {}  # of `copy.deepcopy`, so that what was tied stays tied
    like, successors, replacements = tree.typical_tensor(module), {}, {}
    for path, old in chosen.items():
        as_it_is = {"method": "bn", "affine": old.affine, "bias": old.bias is not None}
        given = as_it_is if path in by_batch else arguments
        successors[path] = _successor(_KINDS[to], old, given, keeps_predictions, like)
        _take_over(old, successors[path], memo)
        restoring.remember(old, successors[path], memo)
        replacements[old] = _with_steps_after(old, successors[path], memo)
    new = tree.rebuilt(module, replacements, memo)
    if data is None:
        return new

    rest = batches(module, data)
    first = next(rest)
    stream = itertools.chain([first], rest)
    tracking = {path: x for path, x in successors.items() if _has_statistics(x)}
    olds = {path: chosen[path] for path in tracking}
    if tracking and keeps_predictions:
        converting.learn_statistics(adapter, olds, stream, batch_size, tracking)
    elif tracking:
        converting.learn_statistics(TorchAdapter(new), tracking, stream, batch_size)
    if keeps_predictions and check:
        counterparts = {
            replacements[old]: Counterpart(old, Affine.of(TorchNorm(old)).gain())
            for old in olds.values()
        }
        TorchReference(module, olds, first).require_same(new, counterparts)
    if by_batch:
        warnings.warn(
            f"{listing(by_batch)} have no running statistics. To keep the predictions they have "
            "method='bn', and do not whiten.",
            stacklevel=2,
        )
    return new


def _successor(
    kind: Any, old: Any, arguments: Mapping[str, Any], keeps_predictions: bool, like: Tensor
) -> Any:
    """A new module with the settings and flags of ``old``, but for ``arguments``."""
    like = next((x for x in (old.weight, old.running_mean) if x is not None), like)
    tracks = old.running_mean is not None
    carried = {
        "eps": old.eps,
        # 0 is a way to freeze the statistics, and stays.
        "momentum": 0 if old.momentum == 0 else "auto",
        "affine": old.affine or keeps_predictions,
        "bias": old.bias is not None or keeps_predictions or not old.affine,
        "track_running_stats": tracks,
        "synchronized": isinstance(old, nn.SyncBatchNorm),
        "process_group": getattr(old, "process_group", None),
    }
    carried = {name: x for name, x in carried.items() if name in inspect.signature(kind).parameters}
    new = kind(old.num_features, device=like.device, dtype=like.dtype, **{**carried, **arguments})
    if keeps_predictions and tracks and (new.bias is None or new.running_mean is None):
        raise ValueError(
            "A coloring keeps the predictions only with `affine`, `bias` and `track_running_stats`"
        )
    new.training = old.training
    new._ranks = frozenset(rank for kind, rank in _RANKS.items() if isinstance(old, kind))
    if tracks and not old.track_running_stats and "track_running_stats" not in arguments:
        new.track_running_stats = False  # PyTorch's way to stop the averages and keep them
    return new


def _take_over(old: Any, new: Any, memo: dict[int, Any]) -> None:
    """Give ``new`` the parameters and the statistics of ``old``, where both have them."""
    for name in ("weight", "bias"):
        parameter, own = getattr(old, name), getattr(new, name)
        if parameter is None or own is None:
            continue
        if new.weight.ndim > 1:  # Each coloring needs a shift of its own, so nothing stays tied.
            values = scaling_weight(namespace_of(parameter), parameter.detach().clone(), own.shape)
            setattr(new, name, nn.Parameter(values, parameter.requires_grad))
        else:
            setattr(new, name, copy.deepcopy(parameter, memo))
    if _has_statistics(old) and _has_statistics(new) and not new.running_mean.is_meta:
        converting.start_uncorrelated(TorchNorm(old), TorchNorm(new))


def _has_statistics(norm: Any) -> bool:
    return getattr(norm, "running_mean", None) is not None


def _with_steps_after(old: Any, new: nn.Module, memo: dict[int, Any]) -> nn.Module:
    if not (names := norms.steps_after(old)):
        return new
    steps = OrderedDict(norm=new, **{x: copy.deepcopy(getattr(old, x), memo) for x in names})
    chain = nn.Sequential(steps)
    chain.training = old.training
    return chain
