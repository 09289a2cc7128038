"""Which batch norms `convert` replaces, which it leaves alone, and which it refuses."""

import difflib
import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from bwref._arrays.checks import listing
from bwref._arrays.torch_private import BatchNorm, Dropout, FusedModule
from bwref.torch._surgery import graph, norms, tree

_REARRANGING_MODULES = (nn.Identity, nn.Flatten, nn.Unflatten)
_REARRANGING_CALLS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("transpose", "permute", "movedim", "contiguous"),
}


def choose(module: nn.Module, names: Any, *, keeps_predictions: bool) -> dict[str, Any]:
    """The batch norms that ``names`` stands for, by their paths."""
    found = {path: x for path, x in module.named_modules() if norms.is_standard(x)}
    if not found:
        raise ValueError(f"The {type(module).__name__} has no batch norm")
    if names is None:
        chosen = _unharmed(module, found, keeps_predictions)
    elif callable(names) and not isinstance(names, nn.Module):
        chosen = {path: norm for path, norm in found.items() if names(norm)}
    else:
        names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
        named = {_named(module, found, name) for name in names}
        chosen = {path: norm for path, norm in found.items() if norm in named}
    if not chosen:
        raise ValueError(f"`names` chooses none of {listing(found)}")
    fused = {x for each in tree.find(module, FusedModule).values() for x in each.children()}
    for path, norm in chosen.items():
        if getattr(norm, "has_uninitialized_params", bool)():
            raise ValueError(f"{tree.label(path, norm)} has no size yet. Call the module once.")
        if norm in fused:
            raise ValueError(
                f"{tree.label(path, norm)} is fused with another layer, which needs a plain batch "
                "norm. Convert the module before fusing it, or leave this out with `names`."
            )
        own = "a `forward` of its own" if norms.steps_after(norm) is None else None
        if extra := own or tree.extras(norm):
            raise ValueError(
                f"{tree.label(path, norm)} has {extra}, which BatchWhitening would not repeat. "
                "Leave it out with `names`."
            )
    return chosen


def _named(module: nn.Module, found: Mapping[str, Any], name: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"`names` must be None, a function, or paths. Received: {name!r}")
    named = dict(module.named_modules(remove_duplicate=False)).get(name)
    if named is None:
        nearest = listing(difflib.get_close_matches(name, found, cutoff=0))
        raise ValueError(f"`names` has {name!r}, which the module lacks. The nearest are {nearest}")
    if not norms.is_standard(named):
        raise ValueError(f"`names` has {tree.label(name, named)}, which is no batch norm")
    return named


def _unharmed(module: nn.Module, found: dict[str, Any], keeps_predictions: bool) -> dict[str, Any]:
    after_dropout = _after_dropout(module)
    harmed = {
        "they are frozen or in `eval()`, and whitening would change features that cannot adapt": [
            path for path in found if not keeps_predictions and _is_frozen(module, path)
        ],
        "they come straight after dropout, whose noise whitening would expect at inference too": [
            path for path, norm in found.items() if norm in after_dropout
        ],
    }
    chosen = {path: x for path, x in found.items() if not any(path in y for y in harmed.values())}
    reasons = " ".join(
        f"These stay batch norms, as {reason}: {listing(paths)}."
        for reason, paths in harmed.items()
        if paths
    )
    advice = "To replace them all the same, choose them with `names`."
    if not chosen:
        raise ValueError(f"No batch norm can be replaced without harm. {reasons} {advice}")
    if reasons:
        warnings.warn(f"{reasons} {advice}", stacklevel=4)
    return chosen


def _is_frozen(module: nn.Module, path: str) -> bool:
    """A norm without parameters is judged by the nearest module around it that has some."""
    norm = module.get_submodule(path)
    while not (parameters := list(module.get_submodule(path).parameters())) and path:
        path = path.rpartition(".")[0]
    learns = not parameters or any(x.requires_grad for x in parameters)
    return not learns or norm.momentum == 0 or norms.keeps_statistics(norm, module)


def _after_dropout(module: nn.Module) -> set[nn.Module]:
    """The modules whose input comes from dropout, with at most a change of shape between."""
    if len(list(module.modules())) == 1:
        return set()
    if (traced := graph.trace(module, training=True)) is None:
        # Its parts may still be traced. Between them, go by the order in which they were added.
        layers = [
            x
            for x in module.modules()
            if isinstance(x, BatchNorm) or not (any(x.children()) or _rearranges(x))
        ]
        in_order = {after for before, after in itertools.pairwise(layers) if _drops(before)}
        return in_order.union(*map(_after_dropout, module.children()))

    def is_dropped(node: Any) -> bool:
        if node.op == "call_module":
            layer = traced.twin.get_submodule(node.target)
            return _drops(layer) or (_rearranges(layer) and is_fed_dropped(node))
        name = getattr(node.target, "__name__", node.target)
        if node.op == "call_function" and "dropout" in name:
            return bool(node.kwargs.get("p") != 0)
        return name in _REARRANGING_CALLS and is_fed_dropped(node)

    def is_fed_dropped(node: Any) -> bool:
        return any(map(is_dropped, node.all_input_nodes[:1]))

    nodes = filter(is_fed_dropped, traced.graph.find_nodes(op="call_module"))
    return {traced.originals[traced.twin.get_submodule(node.target)] for node in nodes}


def _drops(layer: nn.Module) -> bool:
    return isinstance(layer, Dropout) and layer.p > 0


def _rearranges(layer: nn.Module) -> bool:
    return isinstance(layer, _REARRANGING_MODULES)
