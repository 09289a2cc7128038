"""The output folder: checked before any work, and never left with a half-written file."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bwkeras.experiments.errors import UserError


def unused_folder(name: str) -> Path:
    """Return the first of `runs/NAME`, `runs/NAME-2`, ... that does not exist."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())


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
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
            draft = Path(scratch, path.name)
            yield draft
            draft.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


def write_json(path: Path, document: Any) -> None:
    """Write strict JSON, atomically."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
