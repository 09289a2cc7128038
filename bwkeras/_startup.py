"""Importing Keras with a helpful error, and giving classes a module name that will not move."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import wrapt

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


def publish(home: str, package: str, names: Sequence[str] | None = None) -> None:
    """Once the module ``home`` is imported, make its classes say that they belong to ``package``.

    A pickle names a class by its module, so it must be one that will not move. ``names`` are the
    classes to rename, and by default all in ``__all__``.
    """

    def rename(module: ModuleType) -> None:
        for name in names or module.__all__:
            if isinstance(value := getattr(module, name), type):
                value.__module__ = package

    wrapt.register_post_import_hook(rename, home)
