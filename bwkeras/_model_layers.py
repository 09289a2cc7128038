"""Finding a model's norm layers, however deep, and watching what flows into them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras.layers import BatchWhitening

NORMS = (keras.layers.BatchNormalization, BatchWhitening)


def find(model: keras.Layer, kinds: type | tuple[type, ...]) -> dict[str, Any]:
    """The layers of these kinds, once each, by their paths below ``model``: ``block/norm``."""
    found: dict[str, Any] = {}
    seen = set()

    def visit(parent: keras.Layer, prefix: str) -> None:
        # `layers` exists only on models, and would miss what is inside a custom layer.
        for layer in parent._flatten_layers(include_self=False, recursive=False):
            if id(layer) in seen:
                continue
            seen.add(id(layer))
            path = prefix + layer.name
            if isinstance(layer, kinds):
                while path in found:  # Only a functional model insists on distinct names.
                    path += "'"
                found[path] = layer
            visit(layer, path + "/")

    visit(model, "")
    return found


def to_numpy(tensor: Any) -> NDArray[Any]:
    return np.asarray(keras.ops.convert_to_numpy(tensor))


@contextmanager
def watching(
    norms: Mapping[str, Any], observe: Callable[[str, NDArray[Any], NDArray[np.bool_]], None]
) -> Iterator[None]:
    """Show ``observe`` each eager call of these norms, and keep them in inference mode.

    It gets the path, the input as (examples, positions, features) in float32 or wider, and which
    of those positions are not masked.
    """

    def call(path: str, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        x = np.moveaxis(to_numpy(inputs), layer.axis, -1)
        kept = np.ones((), bool) if mask is None else to_numpy(mask).astype(bool)
        kept = np.broadcast_to(kept.T, x.shape[-2::-1]).T  # A mask covers the first axes.
        x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
        observe(path, x.reshape(len(x), -1, x.shape[-1]), kept.reshape(len(x), -1))
        masks = {} if mask is None else {"mask": mask}
        return type(layer).call(layer, inputs, training=False, **masks)

    # Through `vars`, since Keras would track what is set as an attribute.
    earlier = {path: vars(layer).get("call") for path, layer in norms.items()}
    try:
        for path, layer in norms.items():
            vars(layer)["call"] = partial(call, path, layer)
        yield
    finally:
        for path, layer in norms.items():
            vars(layer).pop("call", None)
            if earlier[path] is not None:
                vars(layer)["call"] = earlier[path]
