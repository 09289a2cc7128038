"""From BatchWhitening back to the batch norm that `convert` replaced."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import nn

from bwref._tools.affine import gets_weights_back, mixing_once_trained, split_into, weights_of
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import norms, stock, tree
from bwref.torch._surgery.pairing import Pairing

_REPLACED = "_replaced_norm"
_STOCK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def remember(old: Any, new: nn.Module, memo: dict[int, Any]) -> None:
    """Keep a copy of ``old`` with ``new``. It is no child, so no state or optimizer sees it."""
    if isinstance(new, BatchWhitening):
        # A process group cannot be copied. The new module holds it, and hands it back.
        memo[id(getattr(old, "process_group", None))] = None
        object.__setattr__(new, _REPLACED, copy.deepcopy(old, memo))


def changes(
    module: nn.Module, path: str, pairing: Pairing, rank: int | None
) -> dict[nn.Module, nn.Module]:
    """What replaces the layer before the norm at ``path``, if it changes, and then the norm."""
    norm = module.get_submodule(path)
    source = pairing.sources.get(norm)

    def refusal(reason: str) -> ValueError:
        return ValueError(f"{tree.label(path, norm)} cannot become a batch norm. {reason}")

    unknown_rank = "The rank of its input is not known, so pass `data`."
    standard = vars(norm).get(_REPLACED)
    if standard is None:
        if rank is None:
            raise refusal(unknown_rank)
        if rank not in _STOCK or norm.axis % rank != 1:
            raise refusal("Those take 2 to 5 axes, with the features on axis 1.")
        standard = _stock_norm(norm, rank)
    tied = _tied_parameters(module)
    if tied.intersection(standard.parameters(recurse=False)):
        raise refusal("It would share a parameter with another module.")

    before, standard = standard, _blank_copy(standard, norm, tree.typical_tensor(source or module))
    view, whitening = norms.TorchNorm(standard), norms.TorchNorm(norm)
    had_weights = _REPLACED in vars(norm) and not getattr(before.running_mean, "is_meta", True)
    is_unchanged = had_weights and gets_weights_back(
        view, weights_of(norms.TorchNorm(before)), whitening
    )
    if is_unchanged:
        mixing, count = mixing_once_trained(whitening), before.num_batches_tracked
    else:
        mixing, count = split_into(view, whitening), norm.num_batches_tracked
    standard.num_batches_tracked.copy_(count)
    # `convert` made a chain of a norm that has an activation inside.
    old = module.get_submodule(path.rpartition(".")[0]) if norms.steps_after(standard) else norm
    if mixing is None:
        return {old: standard}

    if source is None:
        problem = pairing.why_unpaired(norm)
    elif tied.intersection(source.parameters()):
        problem = "That layer shares a parameter with another module."
    elif type(source) is nn.Linear and rank is None:
        problem = unknown_rank
    elif not stock.can_merge(source, mixing, norm.axis, rank):
        problem = (
            f"That is a {type(source).__name__}, and must be a plain Linear or convolution over "
            "the same axis, with no groups that cut through the whitening's."
        )
    elif is_unchanged:
        return {old: standard}
    else:
        merged = stock.merged(source, mixing)
        merged.bias = None if source.bias is None else merged.bias
        return {source: merged, old: standard}
    raise refusal(f"Its matrix must be merged into the layer before it. {problem}")


def _stock_norm(norm: BatchWhitening, rank: int) -> nn.Module:
    """The batch norm with the arguments that ``norm`` was built with."""
    kind = nn.SyncBatchNorm if norm.synchronized else _STOCK[rank]
    given: dict[str, Any] = {} if norm._eps is None else {"eps": norm.eps}
    given |= {} if norm.momentum == "auto" else {"momentum": norm.momentum}
    standard = kind(norm.num_features, affine=norm.affine, **given)
    if norm.bias is None:
        standard.bias = None
    return standard


def _blank_copy(standard: Any, norm: BatchWhitening, typical: torch.Tensor) -> Any:
    """A copy of a batch norm, with new tensors of the device and dtype that ``norm`` has now."""
    new, like = copy.deepcopy(standard), typical if norm.weight is None else norm.weight
    for name, old in standard.named_parameters(recurse=False):
        if name in ("weight", "bias"):
            learns = getattr(getattr(norm, name), "requires_grad", old.requires_grad)
            setattr(new, name, nn.Parameter(like.new_empty(old.shape), learns))
    new.running_mean, new.running_var = (like.new_empty(norm.num_features) for _ in range(2))
    new.num_batches_tracked = torch.zeros_like(norm.num_batches_tracked)
    if isinstance(new, nn.SyncBatchNorm):
        new.process_group = norm.process_group
    return new


def _tied_parameters(module: nn.Module) -> set[nn.Parameter]:
    """Those that several modules would hold, with the old batch norms back in place."""
    originals = (vars(each).get(_REPLACED, each) for each in module.modules())
    holders = Counter(x for each in originals for x in each.parameters(recurse=False))
    return {x for x, count in holders.items() if count > 1}
