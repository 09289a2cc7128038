"""Batches read as they are needed from a folder too large for memory, such as ImageNet."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bwkeras._experiments import UserError
from bwkeras._experiments.datasets import folders, images
from bwkeras._experiments.datasets.dataset import Examples, RawData, assemble
from bwkeras._experiments.datasets.feeds import BatchSource

_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
_TEST_CROP = 224 / 256  # of the shorter side

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


class Streamed(BatchSource):
    """The usual ImageNet crops: random for training, and central for testing."""

    def __init__(self, folder: Path, side: int) -> None:
        if not folder.is_dir():
            raise UserError(
                f"--data {str(folder)!r} is not a folder: this recipe needs one of images, "
                "as train/CLASS/* and val/CLASS/*"
            )
        parts, notes = folders.listing(folder)
        self._folder, self._paths = folder, [path for part in parts for path in part]
        # The data set's inputs are indices into the paths.
        indices = np.split(np.arange(len(self._paths)), [len(parts[0])])
        labels = (np.array([*part.values()]) for part in parts)
        train, *test = map(Examples, indices, labels)
        # Opening a million JPEGs would take long, and they have neither pages nor deep pixels.
        others = [path for path in self._paths if path.suffix.lower() not in (".jpg", ".jpeg")]
        survey = images.Survey(others)
        self._white = survey.white
        raw = RawData(train, test[0] if test else None, notes + survey.notes())
        data = assemble(raw, name=folder.name, source=str(folder), seed=0)
        super().__init__(data, (side, side, 3))

    @cached_property
    def fingerprint(self) -> str:
        files = [(str(p.relative_to(self._folder)), p.stat().st_size) for p in self._paths]
        return hashlib.sha256(ascii(files).encode()).hexdigest()

    def scaling(self) -> keras.layers.Rescaling:
        scale, offset = 1 / (255 * _DEVIATION), -_MEAN / _DEVIATION
        return keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")

    def inputs(self, x: NDArray[Any], rng: np.random.Generator | None = None) -> NDArray[Any]:
        # Each image has its own generator, so the order of the threads does not matter.
        rngs = rng.spawn(len(x)) if rng else [None] * len(x)
        with ThreadPoolExecutor() as pool:
            return np.array(list(pool.map(self._crop, x[:, 0], rngs)), np.float32)

    def _crop(self, index: int, rng: np.random.Generator | None) -> NDArray[np.uint8]:
        image = images.decoded(self._paths[index], "RGB", self._white)
        box = _random_box(*image.size, rng) if rng else _central_box(*image.size)
        height, width, _ = self.shape
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, box))
        return pixels[:, ::-1] if rng and rng.random() < 0.5 else pixels


def _central_box(width: int, height: int) -> Box:
    side = _TEST_CROP * min(width, height)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _random_box(width: int, height: int, rng: np.random.Generator) -> Box:
    """From 8% to all of the area, at a ratio from 3:4 to 4:3; or the whole, if none fits."""
    for _ in range(10):
        area, ratio = rng.uniform(0.08, 1) * width * height, (4 / 3) ** rng.uniform(-1, 1)
        across, down = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if across <= width and down <= height:
            left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height
