"""Writing a file so that it changes at once or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which becomes ``path`` if the block succeeds."""
    target = Path(path).resolve()  # A link goes on leading to the file.
    # Not from `tempfile`: on Windows, what is made in its folders stays private to its owner.
    scratch = target.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        scratch.mkdir()
        yield (draft := scratch / target.name)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if scratch.name not in str(error.filename):
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
