"""Result files: their folder is checked before any work, and none is left half-written."""

import json
import platform
import tempfile
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import keras

import bwref
from bwkeras._experiments import UserError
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


def unused_folder(name: str) -> Path:
    """The first of `runs/NAME`, `runs/NAME-2`, ... that does not exist."""
    folder, number = Path("runs", name), 1
    while folder.exists():
        number += 1
        folder = Path("runs", f"{name}-{number}")
    return folder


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


def write(path: Path, save: Callable[[Path], object]) -> None:
    """Have `save` write to a draft, which atomically becomes `path` if `save` succeeds."""
    try:
        with internal.replacing(path) as draft:
            save(draft)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


def write_json(path: Path, document: Any) -> None:
    """Write strict JSON, atomically."""
    text = json.dumps(document, indent=2, allow_nan=False) + "\n"
    write(path, lambda draft: draft.write_text(text, encoding="utf-8"))
