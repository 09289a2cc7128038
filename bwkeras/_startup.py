"""Importing Keras, with a useful message where that fails."""

import importlib
import os
import sys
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


def import_keras() -> None:
    if _is_command_line():
        # TensorFlow's start-up notices would bury the command's own messages.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        keras = importlib.import_module("keras")
        if not hasattr(keras, "ops"):
            raise ImportError(f"found Keras {keras.__version__}")
    except ImportError as error:
        message = f"bwkeras needs Keras 3 and one of its backends ({error}). {_ADVICE}"
        if _is_command_line():
            sys.exit(message)
        raise ImportError(message) from error
