"""Which batch norms `convert` replaces, which it leaves alone, and which it refuses."""

import difflib
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bwref._arrays.checks import listing
from bwref._tools.adapter import ENDS, Adapter, Operation

ADVICE_TO_BUILD = (
    "To try whitening there, write the layer into the model's source, and give `compare` a "
    "function that builds each version."
)


def choose(adapter: Adapter, selection: Any, *, keeps_predictions: bool) -> dict[str, Any]:
    """The batch norms that ``selection`` stands for, by their paths and in the model's order.

    It is a predicate, a name, or several names. Or it is None for all, or ``"ends"`` for the first
    and the last, and then those that whitening would harm are left out.
    """
    norms = adapter.batch_norms()
    if not norms:
        raise ValueError(f"{adapter.label} has no {adapter.batch_norm}")
    means_ends = isinstance(selection, str) and selection == ENDS
    # A batch norm that is itself named "ends" goes first.
    means_ends = means_ends and not any(x in norms.values() for x in adapter.named(ENDS))
    is_default = selection is None or means_ends
    if is_default:
        offered = _ends(adapter, norms) if means_ends else norms
        wanted = _unharmed(adapter, offered, keeps_predictions)
    elif callable(selection) and not isinstance(selection, adapter.layer_class):
        wanted = list(filter(selection, norms.values()))
    else:
        is_one = isinstance(selection, str) or not isinstance(selection, Iterable)
        names = [selection] if is_one else selection
        wanted = [norm for name in names for norm in _named(adapter, norms, name)]
    if not (wanted or is_default):
        raise ValueError(f"`{adapter.selector}` chooses none of {listing(norms)}")

    chosen = {path: norm for path, norm in norms.items() if norm in wanted}
    for path, norm in chosen.items():
        if obstacle := adapter.obstacle(norm):
            raise ValueError(
                f"{path!r} ({type(norm).__name__}) {obstacle}. Leave it out with "
                f"`{adapter.selector}` to convert the others. {ADVICE_TO_BUILD}"
            )
    return chosen


def after_dropout(operations: Sequence[Operation]) -> set[Any]:
    """The layers that dropout's output reaches with no weights in between but one dense layer.

    Behind a dense layer, whitening the noise can multiply a regression's error by four. Behind a
    convolution it does far less harm.
    """
    passed: dict[Operation, int] = {}  # for each noisy output, the dense layers since its dropout
    reached = set()
    for operation in operations:
        if counts := [passed[source] for source in operation.sources if source in passed]:
            reached.add(operation.layer)
            if not operation.has_weights:
                passed[operation] = min(counts)
            elif operation.is_dense and min(counts) == 0:
                passed[operation] = 1
        if operation.is_dropout:
            passed[operation] = 0
    return reached


def _ends(adapter: Adapter, norms: Mapping[str, Any]) -> dict[str, Any]:
    """The first and the last norm that the model calls, which need not be the order of `norms`."""
    calls = list(dict.fromkeys(operation.layer for operation in adapter.operations()))
    places = {}
    for path, norm in norms.items():
        # A norm within a layer whose steps are hidden runs when that layer does.
        parents = [path[: separator.start()] for separator in re.finditer("[./]", path)]
        around = [layer for parent in parents for layer in adapter.named(parent)]
        if called := [layer for layer in (norm, *around) if layer in calls]:
            places[path] = calls.index(called[0])
    paths = sorted(places, key=places.__getitem__) or list(norms)
    return {path: norms[path] for path in (paths[0], paths[-1])}


def _unharmed(adapter: Adapter, norms: Mapping[str, Any], keeps_predictions: bool) -> list[Any]:
    """The norms that whitening would not harm. A warning names the others."""
    frozen = (
        [] if keeps_predictions else [x for path, x in norms.items() if adapter.is_frozen(path)]
    )
    harmed = {
        "they are frozen, and the layers around them could not adapt to another output": frozen,
        "they come after dropout, whose noise they would whiten in training and lack at "
        "inference": after_dropout(adapter.operations()),
    }
    remaining = dict(norms)
    for reason, layers in harmed.items():
        if paths := [path for path, norm in remaining.items() if norm in layers]:
            warnings.warn(
                f"{listing(paths)} stay batch norms: {reason}. To convert them anyway, name them "
                f"in `{adapter.selector}`.",
                stacklevel=4,
            )
            remaining = {path: norm for path, norm in remaining.items() if path not in paths}
    return list(remaining.values())


def _named(adapter: Adapter, norms: Mapping[str, Any], name: Any) -> list[Any]:
    argument = f"`{adapter.selector}`"
    if not isinstance(name, str):
        raise TypeError(
            f"{argument} must be None, a function, or names of layers. Received: {name!r}"
        )
    layers = adapter.named(name)
    if found := [layer for layer in layers if layer in norms.values()]:
        return found
    if layers:
        kind = type(layers[0]).__name__
        raise ValueError(f"{argument} has {name!r}, which is a {kind}, not a {adapter.batch_norm}")
    nearest = listing(difflib.get_close_matches(name, norms, cutoff=0))
    raise ValueError(f"{argument} has {name!r}, which the model lacks. The nearest are {nearest}")
