"""Batches from a data set in memory. A batch depends only on the seed, the epoch and the step."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._experiments.datasets import Dataset, Examples, limits
from bwkeras._experiments.datasets.dataset import scaling_axis
from bwkeras._experiments.errors import UserError

Batch = tuple[NDArray[Any], NDArray[Any]]


class Feed(Protocol):
    """A labelled data set, as training sees it."""

    data: Dataset
    shape: tuple[int, ...]
    num_classes: int
    size: int

    @property
    def fingerprint(self) -> str:
        """Changes when the data does."""

    def scaling(self) -> keras.Layer:
        """The first layer of a model for these batches."""

    def train(self, epochs: range, steps: int, batch_size: int, seed: int, augment: bool) -> Any:
        """For `fit`: `steps` full batches for each epoch, in the order of `order`."""

    def test(self, batch_size: int) -> Iterator[Batch]:
        """Every test sample once."""

    def reading(self) -> AbstractContextManager[None]:
        """A scope in which an unreadable file is a `UserError`."""


def input_scaling(x: NDArray[Any]) -> keras.layers.Rescaling:
    """Return the layer that maps the range of `x` to [−1, 1], and constants to 0."""
    axis = scaling_axis(x)
    low, high = (np.asarray(bound, np.float64) for bound in (x.min(axis), x.max(axis)))
    scale = 2 / np.where(high > low, high - low, np.inf)
    offset = -scale * (low + high) / 2
    return keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")


@lru_cache(maxsize=1)
def order(size: int, steps: int, batch_size: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """The indices of an epoch's batches, of shape (steps, batch_size), in one or more passes.

    The remainder sits a pass out: a few samples have a singular covariance, and one step on them
    would spoil the weights and the moving statistics just before the test.
    """
    rng, full = np.random.default_rng([seed, epoch]), size // batch_size
    passes = [rng.permutation(size)[: full * batch_size] for _ in range(-(-steps // full))]
    return np.concatenate(passes).reshape(-1, batch_size)[:steps]


def crop_and_flip(images: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Shift each image by up to an eighth of its side, fill with zeros, and mirror half of them."""
    count, height, width = images.shape[:3]
    margin = min(height, width) // 8
    padded = np.pad(images, [(0, 0), *[(margin, margin)] * 2, *[(0, 0)] * (images.ndim - 3)])
    top, left = rng.integers(2 * margin + 1, size=(2, count, 1))
    rows, columns = top + np.arange(height), left + np.arange(width)
    columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    return np.asarray(padded[np.arange(count)[:, None, None], rows[..., None], columns[:, None]])


def require_images(data: Dataset) -> None:
    if len(data.input_shape) not in (2, 3):
        raise UserError(
            "this model needs images of shape (height, width) or (height, width, channels), "
            f"but the samples of {data.source} have shape {data.input_shape}"
        )
    first, *others = data.input_shape
    # A few planes, or a stack of square ones, and too many channels for any kind of color.
    planes = len(others) == 2 and first < min(others) and (first <= 4 or others[0] == others[1])
    if planes and others[1] > 4:
        raise UserError(
            f"the samples of {data.source} have shape {data.input_shape}, which looks like "
            "(channels, height, width), but this model needs (height, width, channels): "
            "save np.moveaxis(x, 1, -1) instead"
        )


def resized(data: Dataset, side: int) -> Dataset:
    """The data as square images with a channel axis."""
    require_images(data)
    channels = (*data.input_shape, 1)[2]
    count = len(data.train) + len(data.test)
    limits.check_bytes(4 * count * side**2 * channels, f"{count:,} images of {side} x {side}")

    def resize(x: NDArray[Any]) -> NDArray[Any]:
        x = x.reshape(*x.shape[:3], channels).astype(np.float32)
        y = keras.ops.image.resize(x, (side, side), antialias=True, data_format="channels_last")
        return np.asarray(keras.ops.convert_to_numpy(y))

    def converted(part: Examples) -> Examples:
        chunks = np.array_split(part.x, -(-len(part) // 1000))
        return Examples(np.concatenate([resize(chunk) for chunk in chunks]), part.y)

    return replace(data, train=converted(data.train), test=converted(data.test))


class InMemory:
    """A `Feed` from arrays, at their own size or resized to `side`."""

    def __init__(self, data: Dataset, side: int | None = None) -> None:
        self._given, self.data = data, data if side is None else resized(data, side)
        self.shape, self.size = self.data.input_shape, len(data.train)
        self.num_classes = len(data.classes)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in (self._given.train, self._given.test):
            for array in (part.x, part.y):
                digest.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
        return digest.hexdigest()

    @cached_property
    def in_unit_range(self) -> "InMemory":
        """The same with its training samples in [−1, 1], for a model that has no `scaling`."""
        scaling, train = self.scaling(), self.data.train
        x = train.x.astype(np.float32) * scaling.scale + scaling.offset
        return InMemory(replace(self.data, train=Examples(x, train.y)))

    def scaling(self) -> keras.layers.Rescaling:
        return input_scaling(self.data.train.x)

    def train(self, epochs: range, steps: int, batch_size: int, seed: int, augment: bool) -> Any:
        return _Batches(self.data.train, epochs, steps, batch_size, seed, augment)

    def test(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self.data.test), batch_size):
            rows = slice(start, start + batch_size)
            yield self.data.test.x[rows].astype(np.float32), self.data.test.y[rows]

    def reading(self) -> AbstractContextManager[None]:
        return nullcontext()


class _Batches(keras.utils.PyDataset):
    def __init__(
        self,
        samples: Examples,
        epochs: range,
        steps: int,
        batch_size: int,
        seed: int,
        augment: bool,
    ) -> None:
        super().__init__()
        self._samples, self._epochs, self._steps = samples, epochs, steps
        self._batch_size, self._seed, self._augment = batch_size, seed, augment

    def __len__(self) -> int:
        return len(self._epochs) * self._steps

    def __getitem__(self, index: int) -> Batch:
        epoch, step = self._epochs[index // self._steps], index % self._steps
        rows = order(len(self._samples), self._steps, self._batch_size, self._seed, epoch)[step]
        x = self._samples.x[rows].astype(np.float32)
        if self._augment:
            x = crop_and_flip(x, np.random.default_rng([self._seed, epoch, step + 1]))
        return x, self._samples.y[rows]
