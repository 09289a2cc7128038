"""The user's data as batches that every run with one seed gets in the same order."""

import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import IO, Any, NamedTuple

import keras
import numpy as np

from bwkeras._backends import streams
from bwkeras._backends.streams import Stream
from bwkeras._inspect import data as model_data
from bwkeras._inspect import inputs as model_inputs
from bwkeras._inspect.layers import to_numpy
from bwref.internal import comparison

MAX_RECORDED_BYTES = 2**32
"""The most that is written to a temporary file, for all the epochs of one stream."""


class BatchesByEpoch(keras.utils.PyDataset):
    """Batches that depend on the epoch, which whoever trains on them sets."""

    def __init__(self, batch: Callable[[int, int], Any], length: int) -> None:
        super().__init__()
        self._batch, self._length, self.epoch = batch, length, 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._batch(self.epoch, index)


class Reading(NamedTuple):
    """A `Source` as the runs with one seed get it."""

    name: str
    feed: BatchesByEpoch | None  # None for a stream that is too large to record
    for_keras: Any  # what `fit` and `evaluate` are given

    def batches(self) -> Stream:
        """One epoch, as tuples ``(x, y, sample_weight)`` or shorter ones."""
        batches, length = streams.read(self.for_keras if self.feed is None else self.feed)
        return Stream(map(_plain_parts, batches), length)

    def batch_size(self) -> int:
        """That of the first batch."""
        return model_data.examples_in(next(self.batches().batches))

    def non_finite_batches(self) -> Iterator[tuple[str, Any]]:
        """Each batch with NaN or infinity, after the name of the part that holds it."""
        for batch in self.batches().batches:
            for name, part in zip(("inputs", "labels", "sample weights"), batch, strict=False):
                arrays = (x for x in model_data.leaves(part) if isinstance(x, np.ndarray))
                if not all(np.isfinite(x).all() for x in arrays if x.dtype.kind == "f"):
                    yield name, batch

    def sample(self, model: keras.Model) -> list[Any]:
        """The inputs of about `SAMPLE_SIZE` examples, in batches."""

        def inputs() -> Iterator[Any]:
            if (feed := self.feed) is None:
                batches = self.batches().batches
            else:  # From all over the epoch, since a stream may be in order.
                order = _orders(len(feed), None if model_inputs.is_stateful(model) else 0)(0)
                batches = (feed[int(index)] for index in order)
            count = 0
            while count < comparison.SAMPLE_SIZE and (batch := next(batches, None)) is not None:
                count += model_data.examples_in(batch)
                yield batch[0]

        try:
            return model_data.sample(model, inputs(), comparison.SAMPLE_SIZE)
        except (TypeError, ValueError):  # They are ragged, or differ in length.
            return list(inputs())


class Source:
    """``data`` as `fit` takes it, checked. ``name`` is the argument that it was given as."""

    def __init__(self, name: str, model: keras.Model, data: Any, batch_size: int | None) -> None:
        self.name, self.data, self._size = name, data, batch_size or 32
        self._stateful = model_inputs.is_stateful(model)
        if isinstance(data, Iterator):
            raise self._only_once()
        self.arrays = model_data.labelled_arrays(model, data, name)
        if self.arrays and len(self.arrays) == 1 and model.loss is not None:
            raise ValueError(f"`{name}` has no labels for the model's loss. Pass `(x, y)`.")
        if self.arrays is None:
            streams.read(data)

    def read(self, files: ExitStack, epochs: int, seed: int) -> Reading:
        """In an order drawn from ``seed``, wherever `fit` would shuffle."""
        feed = self._feed(files, epochs, seed)
        for_keras = self.data if feed is None else streams.in_the_form_of(self.data, feed)
        return Reading(self.name, feed, for_keras)

    def _feed(self, files: ExitStack, epochs: int, seed: int) -> BatchesByEpoch | None:
        if self.arrays is None:
            return self._record(files.enter_context(tempfile.TemporaryFile()), epochs, seed)
        total, size = model_data.count(self.arrays), self._size
        if not total:
            raise ValueError(f"`{self.name}` holds no examples")
        order = _orders(total, None if self._stateful else seed)
        arrays = keras.tree.lists_to_tuples(self.arrays)  # TensorFlow's batches can hold no list.

        def batch(epoch: int, index: int) -> Any:
            return model_data.take(arrays, order(epoch)[index * size : (index + 1) * size])

        return BatchesByEpoch(batch, -(-total // size))

    def _record(self, file: IO[bytes], epochs: int, seed: int) -> BatchesByEpoch | None:
        """A stream shuffles and augments in ways that cannot be seeded from outside."""
        spans: list[list[tuple[int, int]]] = []
        for epoch in range(epochs):
            spans.append([])
            for batch in self._one_pass():
                spans[-1].append((file.tell(), file.write(pickle.dumps(_plain_parts(batch)))))
                if file.tell() > MAX_RECORDED_BYTES * (epoch + 1) / epochs:
                    file.truncate(0)
                    return None
            if not spans[0]:
                raise ValueError(f"`{self.name}` holds no batches")
            if next(streams.read(self.data).batches, None) is None:
                raise self._only_once()
        # `fit` shuffles the batches of a PyDataset, and of nothing else.
        shuffled = isinstance(self.data, keras.utils.PyDataset) and not self._stateful
        order, lock = _orders(len(spans[0]), seed if shuffled else None), threading.Lock()

        def replay(epoch: int, index: int) -> Any:
            start, length = spans[epoch][order(epoch)[index] % len(spans[epoch])]
            with lock:
                file.seek(start)
                return pickle.loads(file.read(length))

        return BatchesByEpoch(replay, len(spans[0]))

    def _one_pass(self) -> Iterator[Any]:
        has_hooks = isinstance(self.data, keras.utils.PyDataset)
        if has_hooks:
            self.data.on_epoch_begin()
        yield from streams.read(self.data).batches
        if has_hooks:
            self.data.on_epoch_end()

    def _only_once(self) -> ValueError:
        return ValueError(
            f"`{self.name}` can be read only once, and every run must read it. Pass arrays, a "
            "PyDataset, a DataLoader or a tf.data.Dataset that starts anew each time."
        )


def _orders(count: int, seed: int | None) -> Callable[[int], Any]:
    """A function from the epoch to a permutation. Without a seed, nothing is shuffled."""

    @lru_cache(maxsize=1)
    def order(epoch: int) -> Any:
        if seed is None:
            return np.arange(count)
        return np.random.default_rng([seed, epoch]).permutation(count)

    return order


def _plain_parts(batch: Any) -> tuple[Any, ...]:
    parts = batch if isinstance(batch, list | tuple) else (batch,)
    return tuple(keras.tree.map_structure(_plain, part) for part in parts)


def _plain(leaf: Any) -> Any:
    """A dense tensor of any framework as an array. Ragged and sparse ones stay as they are."""
    dense = hasattr(leaf, "__array__") and not hasattr(leaf, "row_splits")
    return (to_numpy(leaf) if keras.ops.is_tensor(leaf) else np.asarray(leaf)) if dense else leaf
