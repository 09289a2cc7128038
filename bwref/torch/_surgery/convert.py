"""From batch norms to BatchWhitening, in a trained module."""

import copy
import inspect
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bwref._arrays.checks import check_choice, listing
from bwref._arrays.namespaces import namespace_of
from bwref._batch.recovery import matching_recovery
from bwref._matrices.moments import Moments
from bwref.torch._family import GroupWhitening, InstanceWhitening, SwitchableWhitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import checking, choosing, norms, statistics, tree
from bwref.torch._surgery.checking import Counterpart
from bwref.torch._surgery.data import calls

_RANKS = {nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
_KINDS = {
    "batch": BatchWhitening,
    "instance": InstanceWhitening,
    "group": GroupWhitening,
    "switchable": SwitchableWhitening,
}
_FIXED = {"num_features", "axis", "device", "dtype"}
_LEAST_MOMENTUM = 0.1
"""The modules' default. A slower average of the covariance lags too far behind the weights."""


def convert(
    module: nn.Module,
    names: Iterable[str] | Callable[[Any], bool] | None = None,
    *,
    to: str = "batch",
    data: Any = None,
    check: bool = True,
    **arguments: Any,
) -> Any:
    """A copy of a module with `BatchWhitening` in place of its batch norms.

    Each new module takes over the old one's eps, momentum, weight, bias, device, dtype, process
    group, and its flags ``training`` and ``requires_grad``. A momentum below 0.1, or None, becomes
    0.1, since slower averages lag behind the weights. The original is not changed.

    With ``data`` and ``recovery="coloring"``, **the predictions stay the same**: each coloring
    starts as ``diag(weight / √(variance + eps)) G⁻¹``, so fine-tuning starts from the module's
    accuracy. Otherwise the copy computes another function, and needs training.

    Args:
        module: Any module that ``copy.deepcopy`` can copy.
        names: Which batch norms to replace: paths as ``named_modules`` gives them, or a function
            from a batch norm to whether it is chosen. None means all but those that whitening
            would harm, which a warning lists: norms straight after dropout, and frozen norms
            unless the predictions stay the same.
        to: ``"batch"``, or ``"instance"``, ``"group"`` or ``"switchable"`` for that whitening. Only
            the first can keep the predictions.
        data: Inputs, as for `recalibrate`, to set the new running statistics from. Without it
            they start from the old means and variances, with no correlations.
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
        >>> new = convert(model, data=x, method="zca", recovery="coloring")
        >>> type(new[1]).__name__, torch.allclose(new(x), model(x), atol=1e-4)
        ('BatchWhitening', True)
    """
    tree.require_module(module)
    if fixed := _FIXED & set(arguments):
        raise ValueError(f"Each new module has the {min(fixed)} of the old, so it cannot be given")
    kind = _KINDS[check_choice("to", to, list(_KINDS))]
    if kind is not BatchWhitening and "recovery" in arguments:
        raise ValueError(f"{kind.__name__} has no `recovery`, and cannot keep the predictions")
    keeps = data is not None and arguments.get("recovery") == "coloring"
    chosen = choosing.choose(module, names, keeps_predictions=keeps)
    # No whitening equals a norm that goes by each batch's statistics even at inference.
    kept = [path for path, old in chosen.items() if keeps and old.running_mean is None]
    memo: dict[int, Any] = {}
    like = next((x for x in module.parameters() if x.is_floating_point()), torch.empty(0))
    successors = {
        old: _successor(kind, old, _as_is(old) if path in kept else arguments, keeps, like, memo)
        for path, old in chosen.items()
    }
    replacements = {old: _with_steps_after(old, new, memo) for old, new in successors.items()}
    new = tree.rebuilt(module, replacements, memo)
    if data is None:
        return new

    batches = calls(module, data)
    first = next(batches)
    tracked = {path: old for path, old in chosen.items() if _has_statistics(successors[old])}
    if tracked:
        watched = {path: old if keeps else successors[old] for path, old in tracked.items()}
        collected = statistics.collect(
            module if keeps else new,
            watched,
            itertools.chain([first], batches),
            successors if keeps else None,
        )
        if unseen := [path for path in tracked if path not in collected]:
            raise ValueError(
                f"No sample of `data` reached {listing(unseen)}. Leave them out with `names`."
            )
        for path, old in tracked.items():
            norms.store(successors[old], *collected[path])
            if keeps:
                _match(old, successors[old])
    if keeps and check:
        counterparts = {
            replacements[old]: Counterpart(path, old, float(_gain(old).abs().max()))
            for path, old in tracked.items()
        }
        checking.require_same(module, new, counterparts, first)
    if kept:
        warnings.warn(
            f"{listing(kept)} have no running statistics. To keep the predictions they have "
            "method='bn', and do not whiten.",
            stacklevel=2,
        )
    return new


def _as_is(old: Any) -> dict[str, Any]:
    return {"method": "bn", "affine": old.affine, "bias": old.bias is not None}


def _successor(
    kind: Any,
    old: Any,
    arguments: Mapping[str, Any],
    keeps: bool,
    like: Tensor,
    memo: dict[int, Any],
) -> Any:
    like = next((x for x in (old.weight, old.running_mean) if x is not None), like)
    tracks = old.running_mean is not None
    carried = {
        "eps": old.eps,
        # 0 is a way to freeze the statistics, and stays.
        "momentum": 0 if old.momentum == 0 else max(old.momentum or 0, _LEAST_MOMENTUM),
        "affine": old.affine or keeps,
        "bias": old.bias is not None or keeps or not old.affine,
        "track_running_stats": tracks,
        "synchronized": isinstance(old, nn.SyncBatchNorm),
        "process_group": getattr(old, "process_group", None),
    }
    carried = {name: x for name, x in carried.items() if name in inspect.signature(kind).parameters}
    new = kind(old.num_features, device=like.device, dtype=like.dtype, **{**carried, **arguments})
    if keeps and tracks and (new.bias is None or new.running_mean is None):
        raise ValueError(
            "A coloring keeps the predictions only with `affine`, `bias` and `track_running_stats`"
        )
    new.training = old.training
    new._ranks = frozenset(rank for kind, rank in _RANKS.items() if isinstance(old, kind))
    if tracks and not old.track_running_stats and "track_running_stats" not in arguments:
        new.track_running_stats = False  # PyTorch's way to stop the averages and keep them
    for name in ("weight", "bias"):
        before, after = getattr(old, name), getattr(new, name)
        if before is None or after is None:
            continue
        if getattr(new, "recovery", None) == "coloring":
            values = before.detach().diag() if name == "weight" else before.detach().clone()
            setattr(new, name, nn.Parameter(values, before.requires_grad))
        else:
            setattr(new, name, copy.deepcopy(before, memo))  # What was tied stays tied.
    if tracks and _has_statistics(new) and not like.is_meta:
        mean, variances = norms.values(old.running_mean), norms.values(old.running_var)
        covariance = norms.groups_of(old).to_block_diagonal(
            namespace_of(mean), variances[:, None, None], norms.groups_of(new)
        )
        norms.store(new, Moments(1, mean, covariance), 0)
    return new


def _has_statistics(new: Any) -> bool:
    return getattr(new, "running_mean", None) is not None


def _with_steps_after(old: Any, new: BatchWhitening, memo: dict[int, Any]) -> nn.Module:
    if not (names := norms.steps_after(old)):
        return new
    steps = OrderedDict(norm=new, **{x: copy.deepcopy(getattr(old, x), memo) for x in names})
    chain = nn.Sequential(steps)
    chain.training = old.training
    return chain


def _gain(old: Any) -> Tensor:
    return norms.recovery(old)[0] / torch.sqrt(norms.values(old.running_var) + old.eps)


@torch.no_grad()
def _match(old: Any, new: BatchWhitening) -> None:
    """Undo the whitening that the module really applies, roundings included."""
    mean, gain = norms.values(new.running_mean), _gain(old)
    offset = norms.recovery(old)[1] - gain * norms.values(old.running_mean)
    coloring, shift = matching_recovery(
        namespace_of(mean), mean, norms.whitening(new), gain, offset
    )
    new.weight.copy_(coloring)
    new.bias.copy_(shift)
