"""Labelled data by name or by path. Each reader returns `RawData`, and `assemble` checks it."""

import os
from pathlib import Path

import keras
from sklearn.datasets import load_digits

from bwkeras._experiments import UserError
from bwkeras._experiments.catalog import DATA_SETS
from bwkeras._experiments.datasets import folders, idx, images, npz
from bwkeras._experiments.datasets.dataset import Dataset, Examples, RawData, assemble, centered

__all__ = ["Dataset", "Examples", "centered", "load", "path_of"]


def path_of(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises for a name like ~draft


def load(source: str, *, seed: int = 0, image_size: int | None = None) -> Dataset:
    """Read one of `DATA_SETS` or a path, or raise `UserError`.

    A name wins over a folder called the same: `./mnist` is the folder. `seed` picks the test
    samples of data that comes without any, and `image_size` applies to a folder of images.
    """
    name, path = source.lower().replace("_", "-"), path_of(source)
    if name not in DATA_SETS and not (source and path.exists()):
        raise UserError(
            f"--data {source!r} is not an existing path, nor one of {', '.join(DATA_SETS)}"
        )
    if image_size is not None and (name in DATA_SETS or not path.is_dir() or idx.find(path)):
        raise UserError("--image-size applies only to a folder of images")
    if name in DATA_SETS:
        return assemble(_read_named(name), name=name, source=name, seed=seed)
    name = folders.as_text(path.resolve().name if path.is_dir() else path.stem)
    try:
        return assemble(_read_path(path, image_size), name=name, source=source, seed=seed)
    except UserError as error:
        raise UserError(f"{source}: {error}") from error


def _read_path(path: Path, image_size: int | None) -> RawData:
    if path.is_dir():
        return idx.read(path) if idx.find(path) else images.read(path, image_size)
    if path.suffix.lower() == ".npz":
        return npz.read(path)
    raise UserError("not an .npz file; for IDX files or images, pass the folder that holds them")


def _read_named(name: str) -> RawData:
    """Load scikit-learn's bundled digits, or a data set that Keras downloads and caches."""
    if name == "digits":
        digits = load_digits()
        return RawData(Examples(digits.images, digits.target))
    try:
        train, test = getattr(keras.datasets, name.replace("-", "_")).load_data()
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise UserError(
            f"could not download {name} ({error}); "
            "check the connection, or pass --data the path of a local copy"
        ) from error
    return RawData(Examples(*train), Examples(*test))
