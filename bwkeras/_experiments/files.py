"""Result files: their folder is checked before any work, and none is left half-written."""

import json
import platform
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import keras

import bwref
from bwkeras._experiments.errors import UserError
from bwref import internal

Json = dict[str, Any]


def versions() -> dict[str, str]:
    """Return the versions of what a result depends on."""
    # By module, since a backend's distribution has many names (tensorflow-cpu, ...).
    modules = ("keras", keras.backend.backend(), "numpy")
    return {
        "python": platform.python_version(),
        "batch-whitening": bwref.__version__,
        **{name: import_module(name).__version__ for name in modules},
    }


def prepare(folder: Path, file_names: Iterable[str], *, overwrite: bool) -> None:
    """Create `folder`, and check that the files can be written without losing earlier ones."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to the folder {folder}: {error.strerror}") from error
    for path in (folder / name for name in file_names):
        if path.is_dir():
            raise UserError(f"cannot write {path}: it is a folder")
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists: choose another --out, or pass --overwrite")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which atomically becomes `path` if the block succeeds."""
    try:
        with internal.replacing(path) as draft:
            yield draft
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


def write_json(path: Path, document: Any) -> None:
    """Write strict JSON, atomically."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
