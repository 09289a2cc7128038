"""Importing Keras, with a useful message where that fails."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

_ADVICE = (
    'In a clone of batch-whitening, run `pip install ".[tensorflow]"`. For another backend, '
    'install ".[jax]" or ".[torch]" and set KERAS_BACKEND to "jax" or "torch".'
)


def _is_command_line() -> bool:
    """Whether this process is `bwkeras` or `python -m bwkeras`, which import the package first."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":
        return sys.orig_argv[-len(sys.argv)] in ("bwkeras", "-mbwkeras")
    return Path(program).stem == "bwkeras"


@contextmanager
def _without_notices() -> Iterator[None]:
    """Keep TensorFlow's start-up notices from burying the command's own messages."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Its libraries write some as they load, before they have read that level.
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def import_keras() -> None:
    quiet = _is_command_line() and "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    try:
        with _without_notices() if quiet else nullcontext():
            keras = importlib.import_module("keras")
        if not hasattr(keras, "ops"):
            raise ImportError(f"found Keras {keras.__version__}")
    except ImportError as error:
        message = f"bwkeras needs Keras 3 and one of its backends ({error}). {_ADVICE}"
        if _is_command_line():
            sys.exit(message)
        raise ImportError(message) from error
