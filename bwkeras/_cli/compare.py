"""`bwkeras compare`, of the user's model or of an example."""

import argparse
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from bwkeras._cli import saved_model
from bwkeras._cli.parser import UsageError
from bwkeras._comparison.compare import compare
from bwkeras._experiments import UserError, datasets, files
from bwref.internal import comparison

_FILES = ("comparison.json", "comparison.png")
_EXAMPLE = (
    "An MLP learns to remove noise from 8 × 8 patches of scikit-learn's two photographs (by "
    "danielbuechele\nand vultilion, CC BY 2.0). Other parts of them validate it. Each norm gets "
    "every learning rate.\nThis is a favourable case: the pixels are very correlated, and the "
    "schedule is short."
)
_SIDE, _STRIP, _NOISE = 8, 32, 0.1


def run(arguments: argparse.Namespace) -> None:
    """Print the comparison and save it, even if it is interrupted."""
    if (arguments.model is None) != (arguments.data is None):
        raise UsageError("give both MODEL.keras and --data, or neither for the example")
    if arguments.norm and all(norm.method == "bn" for norm in arguments.norm):
        raise UsageError("--norm needs a whitening method: bn always runs")
    settings = _for_saved_model(arguments) if arguments.model else _for_example(arguments)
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
        given = settings.get("candidates", comparison.DEFAULT_CANDIDATES)
        settings["candidates"] = {name: {**each, "layers": layers} for name, each in given.items()}
    name = arguments.model.stem if arguments.model else "example"
    folder = arguments.out or files.unused_folder(f"{name}-comparison")
    files.prepare(folder, _FILES, overwrite=arguments.overwrite)
    if not arguments.model:
        print(_EXAMPLE, flush=True)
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


def _for_example(arguments: argparse.Namespace) -> dict[str, Any]:
    """Arguments for `compare`, from a model and data that need no download."""
    epochs, batch_size = arguments.epochs or 4, arguments.batch_size or 512
    photos = np.concatenate(load_sample_images().images).astype(np.float32) / 255
    # Every fourth upright strip validates, so no pixel is in both parts.
    strips = np.split(photos, photos.shape[1] // _STRIP, axis=1)
    training = _noisy_patches([s for i, s in enumerate(strips) if i % 4], 2048)
    validation = _noisy_patches(strips[::4], 1024)

    keras.utils.set_random_seed(0)
    size, stack = training[0].shape[1], []
    for _ in range(2):
        dense = keras.layers.Dense(128, use_bias=False)
        stack += [dense, keras.layers.BatchNormalization(momentum=0.9), keras.layers.ReLU()]
    layers = [keras.Input((size,)), *stack, keras.layers.Dense(size)]
    model = keras.Sequential(layers, name="denoiser")
    steps = epochs * -(-len(training[0]) // batch_size)
    rate = keras.optimizers.schedules.CosineDecay(1e-2, steps)
    model.compile(
        keras.optimizers.Adam(rate), "mse", metrics=[keras.metrics.RootMeanSquaredError("rmse")]
    )
    return {
        "model": model,
        "data": training,
        "validation_data": validation,
        "epochs": epochs,
        "batch_size": batch_size,
        "seeds": 2,
    }


def _noisy_patches(strips: list[Any], each: int) -> tuple[Any, Any]:
    patches = [
        extract_patches_2d(s, (_SIDE, _SIDE), max_patches=each, random_state=0) for s in strips
    ]
    clean = np.concatenate(patches).reshape(each * len(strips), -1) - 0.5
    noise = np.random.default_rng(len(strips)).standard_normal(clean.shape, np.float32)
    return clean + _NOISE * noise, clean
