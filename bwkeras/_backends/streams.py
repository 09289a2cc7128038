"""The one reader of streams of batches: tf.data, ``PyDataset``, ``DataLoader`` and any iterable."""

import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

_INFINITE = -1
"""The cardinality of a tf.data.Dataset that repeats for ever."""


class Stream(NamedTuple):
    """One pass over a data set, and its number of batches where that is known."""

    batches: Iterator[Any]
    length: int | None


def read(data: Any, *, finite: bool = True, example_rank: int | None = None) -> Stream:
    """The batches of ``data``, as it gives them.

    Args:
        finite: Whether to refuse a stream that is known never to end.
        example_rank: A tf.data.Dataset whose inputs have this rank is not batched yet, and will be.
    """
    if isinstance(data, str | bytes | dict) or not hasattr(data, "__iter__"):
        raise TypeError(
            "`data` must be an array, or an iterable of batches such as a tf.data.Dataset or a "
            f"PyDataset. Received: {type(data).__name__}"
        )
    if isinstance(data, keras.utils.PyDataset):
        length = _INFINITE if data.num_batches is None else data.num_batches
        data = map(data.__getitem__, itertools.count() if length == _INFINITE else range(length))
    elif hasattr(data, "element_spec") and hasattr(data, "cardinality"):
        data = _batched(data, example_rank) if example_rank else data
        length = int(data.cardinality())
    else:
        length = operator.length_hint(data)
    if finite and length == _INFINITE:
        raise ValueError("`data` never ends. Pass a finite part of it, such as `data.take(1000)`")
    return Stream(iter(data), length if length > 0 else None)


def _batched(data: Any, example_rank: int) -> Any:
    shape = keras.tree.flatten(data.element_spec)[0].shape
    rank = shape.rank
    if rank is None:  # as after `decode_image`
        rank = next((len(keras.tree.flatten(first)[0].shape) for first in data), None)
    if rank != example_rank:
        return data
    # Examples of unknown shape may differ in size, and so may their labels.
    alike = all(spec.shape.is_fully_defined() for spec in keras.tree.flatten(data.element_spec))
    return data.batch(128 if alike else 1)


def in_the_form_of(original: Any, batches: keras.utils.PyDataset) -> Any:
    """``batches`` for `fit`, which would guess from two of them which of their axes can vary."""
    if not hasattr(original, "element_spec"):
        return batches
    data, spec = sys.modules["tensorflow"].data, original.element_spec
    again = data.Dataset.from_generator(
        lambda: map(batches.__getitem__, range(len(batches))),
        output_signature=spec if isinstance(spec, tuple) else (spec,),
    )
    return again.apply(data.experimental.assert_cardinality(len(batches))).prefetch(2)
