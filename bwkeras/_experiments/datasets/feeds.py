"""Batches for training. A batch depends only on the seed, the epoch and the step."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._experiments import UserError
from bwkeras._experiments.datasets.dataset import Dataset, Examples, check_bytes, value_range

Batch = tuple[NDArray[Any], NDArray[Any]]


class BatchSource(ABC):
    """A labelled data set, as training sees it: `size` training samples of `shape`."""

    def __init__(self, data: Dataset, shape: tuple[int, ...]) -> None:
        self.data, self.shape = data, shape
        self.size, self.num_classes = len(data.train), len(data.classes)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes when the data does."""

    @abstractmethod
    def scaling(self) -> keras.layers.Rescaling:
        """The first layer of a model for these batches."""

    @abstractmethod
    def inputs(self, x: NDArray[Any], rng: np.random.Generator | None = None) -> NDArray[Any]:
        """The model's inputs for the samples `x` of `data`. With `rng`, they are augmented."""

    def test_batches(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self.data.test), batch_size):
            rows = slice(start, start + batch_size)
            yield self.inputs(self.data.test.x[rows]), self.data.test.y[rows]


class EpochBatches(keras.utils.PyDataset):
    """The training batches of the epoch `number`, counted from 1."""

    def __init__(
        self,
        source: BatchSource,
        number: int,
        *,
        steps: int,
        batch_size: int,
        seed: int,
        augment: bool = False,
    ) -> None:
        super().__init__()
        self._source, self._seeds, self._augment = source, (seed, number), augment
        self._rows = order(source.size, steps, batch_size, seed, number)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, step: int) -> Batch:
        samples, rows = self._source.data.train, self._rows[step]
        rng = np.random.default_rng([*self._seeds, step + 1]) if self._augment else None
        return self._source.inputs(samples.x[rows], rng), samples.y[rows]


def order(size: int, steps: int, batch_size: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """The indices of an epoch's batches, of shape (steps, batch_size), in one or more passes.

    Samples that do not fill a batch are left out of a pass. So few have a singular covariance, and
    one step on them would spoil the weights and the moving statistics just before the test.
    """
    rng, full = np.random.default_rng([seed, epoch]), size // batch_size
    passes = [rng.permutation(size)[: full * batch_size] for _ in range(-(-steps // full))]
    return np.concatenate(passes).reshape(-1, batch_size)[:steps]


class InMemory(BatchSource):
    """Batches from arrays, at their own size or resized to `side`."""

    def __init__(self, data: Dataset, side: int | None = None) -> None:
        self._given = data
        data = data if side is None else _resized(data, side)
        super().__init__(data, data.input_shape)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in (self._given.train, self._given.test):
            for array in (part.x, part.y):
                digest.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
        return digest.hexdigest()

    def scaling(self) -> keras.layers.Rescaling:
        return input_scaling(self.data.train.x)

    def inputs(self, x: NDArray[Any], rng: np.random.Generator | None = None) -> NDArray[Any]:
        x = x.astype(np.float32)
        return crop_and_flip(x, rng) if rng else x


def input_scaling(x: NDArray[Any]) -> keras.layers.Rescaling:
    """Return the layer that maps the range of `x` to [−1, 1], and constants to 0."""
    low, high = value_range(x)
    scale = 2 / np.where(high > low, high - low, np.inf)
    offset = -scale * (low + high) / 2
    return keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")


def crop_and_flip(images: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Shift each image by up to an eighth of its side, fill with zeros, and mirror half of them."""
    count, height, width = images.shape[:3]
    margin = min(height, width) // 8
    padded = np.pad(images, [(0, 0), *[(margin, margin)] * 2, *[(0, 0)] * (images.ndim - 3)])
    top, left = rng.integers(2 * margin + 1, size=(2, count, 1))
    rows, columns = top + np.arange(height), left + np.arange(width)
    columns = np.where(rng.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    return np.asarray(padded[np.arange(count)[:, None, None], rows[..., None], columns[:, None]])


def require_images(shape: tuple[int, ...], source: str) -> None:
    """Refuse samples that are no images, or that have their channels first."""
    if len(shape) not in (2, 3):
        raise UserError(
            "this model needs images of shape (height, width) or (height, width, channels), "
            f"but the samples of {source} have shape {shape}"
        )
    first, *others = shape
    # A few planes, or a stack of square ones, and too many channels for any kind of color.
    planes = len(others) == 2 and first < min(others) and (first <= 4 or others[0] == others[1])
    if planes and others[1] > 4:
        raise UserError(
            f"the samples of {source} have shape {shape}, which looks like "
            "(channels, height, width), but this model needs (height, width, channels): "
            "save np.moveaxis(x, 1, -1) instead"
        )


def _resized(data: Dataset, side: int) -> Dataset:
    """The data as square images with a channel axis."""
    require_images(data.input_shape, data.source)
    channels = (*data.input_shape, 1)[2]
    count = len(data.train) + len(data.test)
    check_bytes(4 * count * side**2 * channels, f"{count:,} images of {side} x {side}")

    def resize(x: NDArray[Any]) -> NDArray[Any]:
        x = x.reshape(*x.shape[:3], channels).astype(np.float32)
        y = keras.ops.image.resize(x, (side, side), antialias=True, data_format="channels_last")
        return np.asarray(keras.ops.convert_to_numpy(y))

    def in_chunks(part: Examples) -> Examples:
        chunks = np.array_split(part.x, -(-len(part) // 1000))
        return Examples(np.concatenate([resize(chunk) for chunk in chunks]), part.y)

    return replace(data, train=in_chunks(data.train), test=in_chunks(data.test))
