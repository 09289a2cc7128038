"""Finding a model's layers, however deep."""

from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._backends import keras_private


def find(model: keras.Layer, kinds: type | tuple[type, ...]) -> dict[str, Any]:
    """The layers of these kinds, once each, by their paths below ``model``: ``block/norm``."""
    found: dict[str, Any] = {}
    seen = set()

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in keras_private.sublayers(parent, recursive=False):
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


def require_built(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if not model.built:
        raise ValueError(
            f"The model {model.name!r} is not built: call it, or load its weights, first"
        )


def to_numpy(tensor: Any) -> NDArray[Any]:
    return np.asarray(keras.ops.convert_to_numpy(tensor))
