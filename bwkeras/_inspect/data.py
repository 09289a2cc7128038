"""A model's inputs from data as users give it to `fit`: arrays or batches, labelled or not."""

import itertools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from bwkeras._backends import streams
from bwkeras._backends.streams import Stream
from bwkeras._inspect import inputs as model_inputs
from bwkeras._inspect.layers import to_numpy
from bwref.internal import as_array, holds_batches

_MAX_HELD_BYTES = 2**30
"""The most that is taken from a stream of batches into memory."""

_ENTRIES_PER_BATCH = 2**22
"""The size of a batch that the user has not chosen: 27 ImageNet images."""


def leaves(inputs: Any) -> list[Any]:
    """The arrays of a nest, without the optional inputs that are None."""
    return [leaf for leaf in keras.tree.flatten(inputs) if leaf is not None]


def examples_in(batch: Any) -> int:
    """Going by its first array. Unlike `count`, this takes ragged tensors and unlike lengths."""
    return int(leaves(batch)[0].shape[0])


def count(inputs: Any) -> int:
    """The number of examples in a nest of arrays."""
    lengths = {array.shape[0] if array.ndim else 0 for array in leaves(inputs)}
    if len(lengths) != 1:
        raise ValueError(f"The inputs in `data` must have one length. Received: {sorted(lengths)}")
    return int(lengths.pop())


def take(inputs: Any, rows: Any) -> Any:
    """Some examples, as dense NumPy arrays."""
    return _map(lambda x: x[rows].toarray() if _is_sparse(x) else np.asarray(x[rows]), inputs)


def examples(model: keras.Model, data: Any, wanted: int) -> Any:
    """Arrays to `take` from: all of ``data`` if it is arrays, or the start of its stream."""
    if (inputs := _whole(model, data)) is not None:
        return inputs
    held = _first_batches(model, data, wanted)
    try:
        return _joined(held)
    except ValueError as error:
        raise ValueError(f"The batches of `data` must be padded to one shape: {error}") from error


def batches(
    model: keras.Model, data: Any, size: int | None = None, *, finite: bool = True
) -> Stream:
    """A stream's own batches, or arrays in a fixed random order, ``size`` examples at a time."""
    if (inputs := _whole(model, data)) is None:
        stream = streams.read(data, finite=finite)
        return Stream((_batch(model, batch) for batch in stream.batches), stream.length)
    if not (total := count(inputs)):
        raise ValueError("`data` holds no examples")
    stateful = model_inputs.is_stateful(model)
    if stateful and (fixed := model_inputs.declared_batch_size(model)):
        if total % fixed:
            raise ValueError(
                f"The model takes only batches of {fixed}, and the {total} examples of `data` do "
                "not divide into those"
            )
        size = fixed
    elif size is None:
        entries = sum(math.prod(array.shape[1:]) for array in leaves(inputs))
        size = int(np.clip(_ENTRIES_PER_BATCH // max(1, entries), 1, 256))
    order = np.arange(total) if stateful else np.random.default_rng(0).permutation(total)
    starts = range(0, total, size)
    return Stream((take(inputs, np.sort(order[i : i + size])) for i in starts), len(starts))


def sample(model: keras.Model, data: Any, wanted: int) -> list[Any]:
    """About ``wanted`` examples of ``data``, or 1 GiB, in batches that can be run again and again.

    They are the start of a stream, or a fixed random choice from arrays.
    """
    held = _first_batches(model, data, wanted)
    try:  # They will be run eagerly, where a few large batches are far quicker than many small.
        joined = _joined(held)
    except ValueError:  # They are padded to different lengths.
        return held
    return list(batches(model, joined).batches)


def labelled_arrays(model: keras.Model, data: Any, name: str) -> tuple[Any, ...] | None:
    """``(x,)``, ``(x, y)`` or ``(x, y, sample_weight)`` of one length, or None for batches."""
    labelled = isinstance(data, list | tuple) and 0 < len(data) <= 3 and _is_inputs(model, data[0])
    if not (labelled or _is_inputs(model, data)):
        return None
    # A tuple is read as `fit` reads its `validation_data`, even if it could be two inputs.
    x, *others = data if labelled else (data,)
    rest = [_array(each) if _is_numbers(each) else _map(_array, each) for each in others]
    parts = (_arrays(model, x), *(each for each in rest if each is not None))
    if len(lengths := {np.shape(array)[:1] for array in leaves(parts)}) != 1:
        found = ", ".join(str(each[0] if each else 0) for each in sorted(lengths))
        raise ValueError(f"The arrays of `{name}` must have one length. Received: {found}")
    return parts


def peek(stream: Stream) -> tuple[Any, Stream]:
    """The first batch that is not empty, and the stream as it was."""
    seen = []
    for batch in stream.batches:
        seen.append(batch)
        if count(batch):
            return batch, stream._replace(batches=itertools.chain(seen, stream.batches))
    raise ValueError("`data` holds no samples")


def _first_batches(model: keras.Model, data: Any, wanted: int) -> list[Any]:
    """Copies of the first `batches`, until they hold ``wanted`` examples or 1 GiB."""
    held, total, size = [], 0, 0
    for batch in batches(model, data, finite=False).batches:
        held.append(_map(np.array, batch))  # A loader may write every batch into the same memory.
        total += count(batch)
        size += sum(array.nbytes for array in leaves(batch))
        if total >= wanted or size >= _MAX_HELD_BYTES:
            break
    if not held:
        raise ValueError("`data` holds no batches")
    return held


def _joined(parts: list[Any]) -> Any:
    return _map(lambda *arrays: np.concatenate(arrays), *parts)


def _whole(model: keras.Model, data: Any) -> Any:
    """The inputs, if ``data`` is one set of arrays, labelled or not. None if it is batches."""
    if _is_inputs(model, data):
        return _arrays(model, data)
    if isinstance(data, tuple) and 0 < len(data) <= 3 and _is_inputs(model, data[0]):
        parts = [leaves(part) for part in data]
        is_batches = holds_batches(parts, _labels_fit(model, np.shape(parts[0][0])))
        return None if is_batches else _arrays(model, data[0])
    return None


def _batch(model: keras.Model, batch: Any) -> Any:
    """One batch's inputs. A DataLoader gives ``(x, y)`` as a list."""
    labelled = isinstance(batch, list | tuple) and 0 < len(batch) <= 3
    for candidate in [batch, batch[0]] if labelled else [batch]:
        if _is_inputs(model, candidate):
            return take(_arrays(model, candidate), slice(None))
    arity = len(model_inputs.shapes(model) or [None])
    raise TypeError(
        f"`data` and each of its batches must be the model's {arity} input array(s), alone or as "
        f"`(inputs, labels)`. Received: a {type(batch).__name__} of {len(leaves(batch))} "
        f"{', '.join(sorted({type(leaf).__name__ for leaf in leaves(batch)}))}"
    )


def _is_inputs(model: keras.Model, value: Any) -> bool:
    """Whether ``value`` has an array for each of the model's inputs, and no more."""
    if _is_numbers(value):
        return True
    flat, shapes = keras.tree.flatten(value), model_inputs.shapes(model)
    if not (leaves(value) and all(hasattr(leaf, "shape") for leaf in leaves(value))):
        return False
    if not isinstance(value, list | tuple):
        return True
    if shapes is None:
        return isinstance(value, list)
    return len(flat) == len(shapes) and not (len(value) == 1 and keras.tree.is_nested(value[0]))


def _labels_fit(model: keras.Model, shape: tuple[int, ...]) -> bool | None:
    """Whether labels may have this shape, or None if only a loss of the user's own could say.

    Dense labels have an output's shape. Sparse ones lack its last axis, or have a 1 there.
    """
    outputs = [tuple(y.shape[1:]) for y in getattr(model, "outputs", None) or ()]
    possible = [each for y in outputs for each in (y, y[:-1], (*y[:-1], 1))]
    fits = not outputs or any(
        all(wanted in (None, length) for length, wanted in zip(shape[1:], each, strict=True))
        for each in possible
        if len(each) == len(shape) - 1
    )
    return fits or (None if model.compiled else False)


def _is_numbers(value: Any) -> bool:
    """Whether ``value`` is an array written as nested lists."""
    while isinstance(value, list) and value:
        if isinstance(value := value[0], numbers.Real) and not hasattr(value, "shape"):
            return True
    return False


def _arrays(model: keras.Model, inputs: Any) -> Any:
    if _is_numbers(inputs):
        return _array(inputs)
    if isinstance(inputs, list | tuple) and len(inputs) == 1 and getattr(model, "inputs", None):
        inputs = inputs[0]
    return _map(_array, inputs)


def _array(value: Any) -> Any:
    """A NumPy array. A SciPy sparse matrix stays sparse until its rows are taken."""
    if _is_sparse(value):
        return value.tocsr()
    if hasattr(type(value), "to_frame"):  # Keras reads a pandas Series as a column.
        value = value.to_frame()
    if tf := sys.modules.get("tensorflow"):
        if isinstance(value, tf.RaggedTensor):
            raise TypeError("`data` is ragged. Pad it with `.to_tensor()`, and mask the padding.")
        if isinstance(value, tf.SparseTensor):
            return tf.sparse.to_dense(tf.sparse.reorder(value)).numpy()
    return to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(as_array("data", value))


def _is_sparse(value: Any) -> bool:
    return hasattr(type(value), "tocsr")


def _map(function: Callable[..., Any], *nests: Any) -> Any:
    return keras.tree.map_structure(lambda *x: None if x[0] is None else function(*x), *nests)
