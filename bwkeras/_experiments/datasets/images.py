"""Decoding a folder's images into one array.

Only the first page or frame of a file is read. Images stay grey if all are stored as grey, and are
otherwise RGB. Grey images of 16 or 32 bits share one scale, and 16-bit colour gives its upper bits.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from bwkeras._experiments import UserError
from bwkeras._experiments.catalog import DEFAULT_IMAGE_SIDE
from bwkeras._experiments.datasets import folders
from bwkeras._experiments.datasets.dataset import (
    Examples,
    RawData,
    check_bytes,
    check_sample_values,
)

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
# Grey, so that both black and white drawings on a transparent ground stay visible.
_BACKGROUND = (128, 128, 128, 255)
_FULL_SCALE = 2**16 - 1


def decoded(path: Path, mode: str, white: int) -> Image.Image:
    """The image upright, opaque and in 8 bits. ``white`` is what becomes 255 in a deeper one."""
    with _opened(path) as image:
        image.load()
        # Turning an image rewrites its other tags, which fails on those that cameras mistype.
        for tag in set(tags := image.getexif()) - {ExifTags.Base.Orientation}:
            del tags[tag]
        ImageOps.exif_transpose(image, in_place=True)
        if _is_deep(image):
            values = _deep(image)
            hidden = values == image.info.get("transparency", -1)
            pixels = np.where(hidden, _BACKGROUND[0], np.rint(values * (255 / white)))
            return Image.fromarray(pixels.astype(np.uint8)).convert(mode)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, _BACKGROUND)
            return Image.alpha_composite(background, image.convert("RGBA")).convert(mode)
        return image.convert(mode)


def read(folder: Path, side: int | None) -> RawData:
    """Read a folder's images as 8-bit arrays of one shape."""
    parts, notes = folders.listing(folder)
    paths = [path for part in parts for path in part]
    survey = Survey(paths)
    shape = survey.shape(side)
    check_sample_values(math.prod(shape))
    check_bytes(len(paths) * math.prod(shape), f"{len(paths):,} images of shape {shape}")
    train, *test = (
        Examples(_decode(list(part), shape, survey.white), np.array([*part.values()]))
        for part in parts
    )
    if resized := sum(count for size, count in survey.sizes.items() if size != shape[:2]):
        notes += (f"{resized:,} image(s) are resized to {shape[0]} x {shape[1]}",)
    return RawData(train, test[0] if test else None, notes + survey.notes())


class Survey:
    """The sizes, colours and bit depths of images, found before any array is made for them."""

    def __init__(self, paths: list[Path]) -> None:
        self.sizes: Counter[tuple[int, int]] = Counter()
        self._grey, self._deep, self._largest = True, 0, 0
        self._paged: list[Path] = []
        self._deep_colour: list[Path] = []
        for path in _progress(paths, "Listing images"):
            with _opened(path) as image:
                self._grey &= Image.getmodebase(image.mode) == "L"
                # A phone's JPEG may hold previews, which are no samples.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    self._paged.append(path)
                if _is_deep(image):
                    self._deep += 1
                    self._largest = max(self._largest, int(_deep(image).max()))
                elif any(";16" in str(tile[-1]) for tile in image.tile) and image.format != "BMP":
                    self._deep_colour.append(path)
                self.sizes[_upright_size(image)] += 1

    @property
    def white(self) -> int:
        """The largest value of the fewest bits, from 8, that hold every deep image."""
        return int(2 ** max(8, self._largest.bit_length()) - 1)

    def shape(self, side: int | None) -> tuple[int, ...]:
        """(height, width) if every image is grey, and otherwise (height, width, 3)."""
        commonest = self.sizes.most_common(1)[0][0]
        factor = min(1, DEFAULT_IMAGE_SIDE / max(commonest))
        size = (side, side) if side else tuple(max(1, round(n * factor)) for n in commonest)
        return size if self._grey else (*size, 3)

    def notes(self) -> tuple[str, ...]:
        notes = []
        if self._paged:
            notes.append(
                f"only the first page or frame is read of {len(self._paged):,} image(s), such as "
                f"{self._paged[0]}"
            )
        if self._deep:
            notes.append(
                f"{self._deep:,} image(s) of over 8 bits have values up to {self._largest:,}, so 0 "
                f"to {self.white:,} is mapped to 0 to 255"
            )
        if self._deep_colour:
            notes.append(
                f"only the upper 8 of 16 bits are read of {len(self._deep_colour):,} image(s) with "
                f"colour or alpha, such as {self._deep_colour[0]}; if dark, save them in an .npz"
            )
        return tuple(notes)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        # From an open file, since Pillow would map an uncompressed TIFF and then misjudge its turn.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            yield image
    except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "its format is not known" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"cannot read the image {path}: {cause}") from error


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """(height, width). Pillow turns a TIFF by itself, at a moment that depends on its version."""
    if image.format == "TIFF":
        image.load()
    sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if sideways else (image.height, image.width)


def _is_deep(image: Image.Image) -> bool:
    """Whether the image is grey with more than 8 bits a pixel."""
    return image.mode.startswith(("I", "F"))


def _deep(image: Image.Image) -> NDArray[Any]:
    """The values of a deep image, which Pillow's `convert` would clip at 255."""
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > _FULL_SCALE:
        raise ValueError("only 8-bit and 16-bit pixels are supported; save others in an .npz")
    return values


def _decode(paths: list[Path], shape: tuple[int, ...], white: int) -> NDArray[np.uint8]:
    x = np.empty((len(paths), *shape), np.uint8)
    mode = "L" if len(shape) == 2 else "RGB"
    for index, path in enumerate(_progress(paths, "Reading images")):
        x[index] = np.asarray(decoded(path, mode, white).resize((shape[1], shape[0])))
    return x


def _progress(paths: list[Path], label: str) -> Iterator[Path]:
    yield from tqdm(paths, desc=label, unit="image", leave=False, delay=2, disable=None)
