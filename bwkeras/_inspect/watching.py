"""Running a model eagerly while some of its layers are watched, and leaving no trace on it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras

from bwkeras._backends import backend, keras_private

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
