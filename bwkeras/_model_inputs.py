"""A model's inputs from data as users give it to `fit`: arrays or batches, labelled or not."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from bwkeras._model_layers import to_numpy

_MAX_HELD_BYTES = 2**30
"""The most that is taken from a stream of batches into memory."""


def count(inputs: Any) -> int:
    """The number of examples in a nest of arrays."""
    lengths = {len(array) if array.ndim else 0 for array in keras.tree.flatten(inputs)}
    if len(lengths) != 1:
        raise ValueError(f"The inputs in `data` must have one length. Received: {sorted(lengths)}")
    return lengths.pop()


def take(inputs: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda array: np.asarray(array[rows]), inputs)


def examples(model: keras.Model, data: Any, wanted: int) -> Any:
    """A nest of NumPy arrays: all of ``data`` if it is arrays, or else the start of its stream."""
    arity = _arity(model)
    # A list is the model's inputs if it has one array for each, and otherwise batches.
    if _is_arrays(data) and not (isinstance(data, list) and arity not in (0, len(data))):
        return _inputs(model, data)
    held, total, size = [], 0, 0
    for batch in _batches(data):
        held.append(_inputs(model, batch))
        total += count(held[-1])
        size += sum(array.nbytes for array in keras.tree.flatten(held[-1]))
        if total >= wanted or size >= _MAX_HELD_BYTES:
            break
    if not held:
        raise ValueError("`data` holds no batches")
    try:
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *held)
    except ValueError as error:
        raise ValueError(f"The batches of `data` must be padded to one shape: {error}") from error


def _arity(model: keras.Model) -> int:
    """The number of the model's inputs, or 0 if it is subclassed and so does not say."""
    return len(getattr(model, "inputs", None) or [])


def _is_arrays(data: Any) -> bool:
    if isinstance(data, dict | list | tuple):
        return all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(data))
    return hasattr(data, "shape")


def _batches(data: Any) -> Iterator[Any]:
    plain = isinstance(data, str | bytes | dict | list | tuple) and not _is_arrays(data)
    if plain or not hasattr(data, "__iter__"):
        raise TypeError(
            "`data` must be an array, a list or dict of arrays, or an iterable of batches such as "
            f"a tf.data.Dataset or a PyDataset. Received: {type(data).__name__}"
        )
    yield from data


def _inputs(model: keras.Model, element: Any) -> Any:
    """Drop labels and sample weights, unless the model has an input for each array."""
    arity = _arity(model)
    # A DataLoader gives (x, y) as a list.
    labelled = isinstance(element, tuple) or (isinstance(element, list) and arity > 0)
    if labelled and len(keras.tree.flatten(element)) != arity:
        element = element[0]
    if arity == 1 and isinstance(element, list | tuple):
        element = element[0]
    return keras.tree.map_structure(
        lambda array: to_numpy(array) if keras.ops.is_tensor(array) else np.asarray(array), element
    )
