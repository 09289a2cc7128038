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


def require_usable(model: Any) -> None:
    """Refuse what is not a built model that predicts by calling itself on the data."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if not model.built:
        raise ValueError(
            f"The model {model.name!r} is not built: call it, or load its weights, first"
        )
    # As in KerasHub's tasks
    if getattr(model, "preprocessor", None) is not None and (
        type(model).predict is not keras.Model.predict
    ):
        raise ValueError(
            f"The model {model.name!r} applies its `preprocessor` in `fit` and `predict`, but not "
            "when it is called, and a copy would lack it. Set `model.preprocessor = None`, and "
            "apply it to the data yourself."
        )


def to_numpy(tensor: Any) -> NDArray[Any]:
    return np.asarray(keras.ops.convert_to_numpy(tensor))
