"""`bwkeras compare`."""

import argparse
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._cli import saved_model
from bwkeras._cli.parser import UsageError
from bwkeras._comparison.compare import compare
from bwkeras._experiments import datasets, example, files
from bwkeras._experiments.errors import UserError
from bwref.internal import comparison

_FILES = ("comparison.json", "comparison.png")


def run(arguments: argparse.Namespace) -> None:
    """Print the comparison and save it, as far as it got."""
    if (arguments.model is None) != (arguments.data is None):
        raise UsageError("give both MODEL.keras and --data, or neither for the example")
    if arguments.norm and all(norm.method == "bn" for norm in arguments.norm):
        raise UsageError("--norm needs a whitening method: bn always runs")
    settings = (
        _for_saved_model(arguments)
        if arguments.model
        else example.settings(arguments.epochs, arguments.batch_size)
    )
    for name in ("epochs", "batch_size", "rate_factors", "max_extra_rates", "seeds"):
        if (value := getattr(arguments, name)) is not None:
            settings[name] = value
    if arguments.norm:
        settings["candidates"] = {
            norm.name: {"method": norm.method, "group_size": norm.group_size}
            for norm in arguments.norm
            if norm.method != "bn"
        }
    if arguments.layers:
        layers = arguments.layers[0] if len(arguments.layers) == 1 else arguments.layers
        settings["candidates"] = comparison.checked_candidates(settings.get("candidates"), "layers")
        for candidate in settings["candidates"].values():
            candidate["layers"] = layers
    name = arguments.model.stem if arguments.model else "example"
    folder = arguments.out or files.unused_folder(f"{name}-comparison")
    files.prepare(folder, _FILES, overwrite=arguments.overwrite)
    if not arguments.model:
        print(example.DESCRIPTION, flush=True)
    try:
        result = compare(**settings)
    except ValueError as error:
        raise UserError(str(error)) from error
    print(f"\n{result}", flush=True)
    for name in _FILES:
        files.write(folder / name, result.save)
    print(f"\nThe numbers and the curves are in {folder}")
    if result.interrupted:
        raise KeyboardInterrupt


def _for_saved_model(arguments: argparse.Namespace) -> dict[str, Any]:
    """Arguments for `compare`, from the user's model and data."""
    model = saved_model.load(arguments.model, "compare", compiled=True)
    if not model.compiled:
        raise UserError(f"{arguments.model} is not compiled: call `compile` before `save`")
    data = datasets.load(arguments.data, seed=arguments.seed, image_size=arguments.image_size)
    data.print_notes()
    training, validation = (
        (
            saved_model.fit_to(model, part.x, "compare", quiet=part is data.test),
            _labels(model, part.y, len(data.classes)),
        )
        for part in (data.train, data.test)
    )
    return {"model": model, "data": training, "validation_data": validation, "epochs": 5}


def _labels(model: keras.Model, y: NDArray[Any], classes: int) -> NDArray[Any]:
    """The indices of the classes, in the form that the model's loss takes."""
    outputs, losses = list(getattr(model, "outputs", None) or ()), keras.tree.flatten(model.loss)
    if len(outputs) != 1 or len(outputs[0].shape) != 2:
        raise UserError("the model must give one vector of scores: call bwkeras.compare in Python")
    width = outputs[0].shape[1]
    if classes > max(width, 2):
        raise UserError(f"--data has {classes} classes, but the model has {width} outputs")
    if width == 1:
        return y[:, None].astype(np.float32)
    name = getattr(losses[0], "__name__", None) or str(losses[0])
    return (
        y if "sparse" in name.lower() else keras.utils.to_categorical(y, width).astype(np.float32)
    )
