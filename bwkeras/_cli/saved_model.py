"""A user's `.keras` file, and data in the shape that it takes."""

import math
from pathlib import Path
from typing import Any

import keras
from numpy.typing import NDArray

from bwkeras._experiments import UserError


def load(path: Path, command: str, *, compiled: bool = False) -> keras.Model:
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    try:
        return keras.saving.load_model(path, compile=compiled)
    except Exception as error:  # Keras raises whatever the archive or a layer's config leads to.
        cause = str(error).partition("Full object config")[0].strip()[-300:]
        raise UserError(
            f"cannot load {path} as a Keras model: {cause} If it has custom layers, load it in "
            f"Python and call bwkeras.{command}."
        ) from error


def fit_to(
    model: keras.Model, x: NDArray[Any], command: str, *, quiet: bool = False
) -> NDArray[Any]:
    """Give the examples the model's shape, by flattening or by adding or dropping axes of 1."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return x
    if len(inputs) > 1:
        raise UserError(f"the model has {len(inputs)} inputs: call bwkeras.{command} in Python")
    wanted, given = tuple(inputs[0].shape[1:]), x.shape[1:]
    squeezed = tuple(n for n in given if n != 1)
    for shape in (given, (*given, 1), (1, *given), squeezed, (math.prod(given),)):
        if len(shape) == len(wanted) and all(
            w in (None, n) for w, n in zip(wanted, shape, strict=True)
        ):
            if shape != given and not quiet:
                print(f"Note: examples of shape {given} are reshaped to {shape} for the model.")
            return x.reshape(len(x), *shape)
    raise UserError(f"the model takes examples of shape {wanted}, but those of --data are {given}")
