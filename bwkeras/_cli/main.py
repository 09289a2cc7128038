"""The `bwkeras` entry point: picks the subcommand, and turns failures into one line."""

import importlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

from bwkeras import _startup
from bwkeras._cli import parser
from bwkeras._experiments import UserError

# The `experiments` extra, by import name.
_OPTIONAL_PACKAGES = {
    "matplotlib": "matplotlib",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "tqdm": "tqdm",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    # A redirected stream may lack Σ or Chinese, and a file's name may be no text at all.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = parser.build().parse_args(argv)
        _load(arguments.command).run(arguments)
    except parser.UsageError as error:
        return _fail(f"error: {error}", 2)
    except (UserError, OSError) as error:
        return _fail(f"error: {error}", 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _load(command: str) -> ModuleType:
    try:
        with nullcontext() if "TF_CPP_MIN_LOG_LEVEL" in os.environ else _without_notices():
            _startup.import_keras()
    except ImportError as error:
        raise UserError(str(error)) from error
    try:
        return importlib.import_module(f"bwkeras._cli.{command}")
    except ModuleNotFoundError as error:
        package = _OPTIONAL_PACKAGES.get(str(error.name).partition(".")[0])
        if package is None:
            raise
        raise UserError(
            f"{package} is missing: in a clone of batch-whitening, "
            'run `pip install ".[experiments]"`'
        ) from error


@contextmanager
def _without_notices() -> Iterator[None]:
    """Keep TensorFlow's start-up notices from burying the command's own messages."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # TensorFlow's libraries write some notices as they load, before they read the variable.
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _fail(message: str, status: int) -> int:
    print("bwkeras:", *message.splitlines(), file=sys.stderr)
    return status
