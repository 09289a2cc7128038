"""Finding a model's layers however deep, and watching their calls without leaving a trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._backends import backend, keras_private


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


Wrapper = Callable[..., Any]
"""Takes a layer, its own `call`, and the arguments of that."""


@contextmanager
def left_unchanged(model: keras.Model) -> Iterator[None]:
    """Drop whatever calls of ``model`` assign: statistics, seeds, states and buffers."""
    layers = [model, *keras_private.sublayers(model, recursive=True)]
    with backend.keeping_native_state(layers), keras.StatelessScope():
        yield


@contextmanager
def replacing(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Give each object another value for a named attribute, for the time being."""
    # Through `vars`, since Keras would track what is set as an attribute.
    absent, earlier = object(), []
    try:
        for owner, name, value in changes:
            earlier.append((vars(owner), name, vars(owner).get(name, absent)))
            vars(owner)[name] = value
        yield
    finally:
        for attributes, name, value in reversed(earlier):
            if value is absent:
                del attributes[name]
            else:
                attributes[name] = value


def wrapping(layers: Iterable[Any], wrapper: Wrapper) -> AbstractContextManager[None]:
    """Send each call of ``layers`` through ``wrapper``."""
    return replacing(
        (layer, name, partial(wrapper, layer, getattr(layer, name)))
        for layer in layers
        for name in ["quantized_call" if layer.quantization_mode else "call"]
    )


@contextmanager
def restoring(variables: Iterable[Any]) -> Iterator[None]:
    """A scope after which these variables have their present values again."""
    before = [(variable, np.array(to_numpy(variable))) for variable in variables]
    try:
        yield
    finally:
        for variable, value in before:
            variable.assign(value)
