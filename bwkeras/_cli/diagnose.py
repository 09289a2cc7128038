"""`bwkeras diagnose`."""

import argparse
import tokenize
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwkeras._cli import saved_model
from bwkeras._diagnosis import diagnose
from bwkeras._experiments import UserError, datasets, files

_FILES = ("diagnosis.json", "diagnosis.html", "diagnosis.png")


def run(arguments: argparse.Namespace) -> None:
    """Print the report, and save it in each of its forms."""
    model = saved_model.load(arguments.model, "diagnose")
    x = saved_model.fit_to(model, _load_inputs(arguments), "diagnose")
    folder = arguments.out or files.unused_folder(f"{arguments.model.stem}-diagnosis")
    files.prepare(folder, _FILES, overwrite=arguments.overwrite)
    try:
        report = diagnose(model, x, batch_size=arguments.batch_size, rng=arguments.seed)
    except ValueError as error:
        raise UserError(str(error)) from error
    print(report, flush=True)
    for name in _FILES:
        files.write(folder / name, report.save)
    print(f"\nThe report is in {folder}")


def _load_inputs(arguments: argparse.Namespace) -> NDArray[Any]:
    source = arguments.data
    if not source.lower().endswith(".npy"):
        data = datasets.load(source, seed=arguments.seed, image_size=arguments.image_size)
        data.print_notes()
        if datasets.centered(data).shift is not None:
            print(
                "Note: the values lie too far from 0 for float32. For a model from `bwkeras train`,"
                " subtract its data.input_shift and pass the result."
            )
        return data.train.x
    if arguments.image_size is not None:
        raise UserError("--image-size applies only to a folder of images")
    try:
        x = np.lib.format.open_memmap(datasets.path_of(source), mode="r")
    except (ValueError, OverflowError, EOFError, tokenize.TokenError) as error:
        raise UserError(f"cannot read {source} as an array of numbers: {error}") from error
    if x.dtype.kind not in "biuf" or x.ndim == 0:
        raise UserError(f"{source} must hold examples of real numbers, not {x.dtype} {x.shape}")
    return np.asarray(x)
