"""Importing Keras with a helpful error."""

import importlib

_ADVICE = (
    'In a clone of batch-whitening, run `pip install ".[tensorflow]"`. For another backend, '
    'install ".[jax]" or ".[torch]" and set KERAS_BACKEND to "jax" or "torch".'
)


def import_keras() -> None:
    """Import Keras, or say what to install."""
    try:
        keras = importlib.import_module("keras")
        if not hasattr(keras, "ops"):
            raise ImportError(f"found Keras {keras.__version__}")
    except ImportError as error:
        if str(error).startswith("bwkeras "):  # Our own import hook raised it, with advice.
            raise
        message = f"bwkeras needs Keras 3 and one of its backends ({error}). {_ADVICE}"
        raise ImportError(message) from error
