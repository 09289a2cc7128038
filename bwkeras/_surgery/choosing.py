"""Which of a model's batch norms `convert` replaces."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from bwkeras._inspect.layers import find
from bwkeras._surgery import graph
from bwref.internal import listing

_NORM = keras.layers.BatchNormalization
_DROPOUTS = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)


def choose(model: keras.Model, layers: Any, *, keeps_predictions: bool) -> dict[str, Any]:
    """The norms that `convert`'s ``layers`` stands for, by their paths."""
    everything = find(model, keras.Layer)
    norms = {path: layer for path, layer in everything.items() if isinstance(layer, _NORM)}
    if not norms:
        raise ValueError(f"The model {model.name!r} has no BatchNormalization layer")
    if layers is None:
        chosen = _unharmed(model, norms, keeps_predictions)
    elif callable(layers) and not isinstance(layers, keras.Layer):
        chosen = {path: layer for path, layer in norms.items() if layers(layer)}
    else:
        names = [layers] if isinstance(layers, str) or not isinstance(layers, Iterable) else layers
        chosen = {path: norms[path] for name in names for path in _named(everything, norms, name)}
    if layers is not None and not chosen:
        raise ValueError(f"`layers` chooses none of {listing(norms)}")
    for path, layer in chosen.items():
        if type(layer).call is not _NORM.call:
            raise ValueError(
                f"{path!r} is a {type(layer).__name__} with a `call` of its own, which "
                "BatchWhitening would not repeat. Leave it out with `layers`."
            )
    return chosen


def _unharmed(
    model: keras.Model, norms: Mapping[str, Any], keeps_predictions: bool
) -> dict[str, Any]:
    """The norms that whitening would not damage. A warning names the others."""
    frozen = [] if keeps_predictions else [layer for layer in norms.values() if not layer.trainable]
    harmed = {
        "they are frozen, and the layers around them could not adapt to another output": frozen,
        "they come straight after dropout, whose noise they would whiten in training and lack at "
        "inference": graph.straight_after(model, _is_dropout),
    }
    chosen = dict(norms)
    for reason, layers in harmed.items():
        if paths := [path for path, layer in chosen.items() if layer in layers]:
            warnings.warn(
                f"{listing(paths)} stay batch norms: {reason}. To convert them anyway, name them "
                "in `layers`.",
                stacklevel=4,
            )
            chosen = {path: layer for path, layer in chosen.items() if path not in paths}
    return chosen


def _is_dropout(layer: Any) -> bool:
    return isinstance(layer, _DROPOUTS) and layer.rate > 0


def _named(everything: Mapping[str, Any], norms: Mapping[str, Any], name: Any) -> list[str]:
    if not isinstance(name, str):
        raise TypeError(
            f"`layers` must be None, a function, or names of layers. Received: {name!r}"
        )
    paths = [path for path, layer in everything.items() if name in (path, layer.name)]
    if found := [path for path in paths if path in norms]:
        return found
    if paths:
        kind = type(everything[paths[0]]).__name__
        raise ValueError(f"`layers` names {name!r}, which is a {kind}, not a BatchNormalization")
    nearest = listing(difflib.get_close_matches(name, norms, cutoff=0))
    raise ValueError(f"`layers` names {name!r}, which the model lacks. The nearest are {nearest}")
