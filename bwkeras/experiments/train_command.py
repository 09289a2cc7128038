"""Train the paper's MLP once per norm, and compare the results."""

import argparse
import math
import textwrap
import warnings
from pathlib import Path

from bwkeras.experiments import datasets, flags, output, plot, training
from bwkeras.experiments.errors import UserError
from bwkeras.experiments.norms import Norm
from bwkeras.experiments.results import Comparison, model_file
from bwkeras.models import mlp

_DEFAULT_NORMS = ("bn", "zca-16", "cd-16", "itn-64")
_WIDTH = 256
_RESULTS = "results.json"
_CURVES = "curves.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `bwkeras train`."""
    parser.add_argument(
        "--data",
        default="digits",
        help=f"{', '.join(datasets.NAMES)}, a folder of IDX files, an .npz file, or a folder of "
        "images by class (default: digits, which needs no download)",
    )
    parser.add_argument(
        "--norm",
        nargs="+",
        action="extend",
        type=_norm,
        help="METHOD or METHOD-GROUPSIZE, where METHOD is bn, pca, zca, cd or itn "
        f"(default: {' '.join(_DEFAULT_NORMS)})",
    )
    parser.add_argument(
        "--epochs",
        type=flags.integer(1),
        metavar="N",
        help=f"(default: {training.DEFAULT_EPOCHS}, or enough for 100 steps)",
    )
    parser.add_argument(
        "--batch-size",
        type=flags.integer(2),
        metavar="N",
        help=f"(default: {training.PAPER_BATCH_SIZE}, or less on a small data set)",
    )
    parser.add_argument(
        "--learning-rate", type=_rate, default=1.0, metavar="RATE", help="of plain SGD (default: 1)"
    )
    flags.add_image_size(parser)
    flags.add_seed(parser, "the initial weights, the batches and any split")
    flags.add_output(parser, f"{_RESULTS}, {_CURVES} and the models")


def run(arguments: argparse.Namespace) -> None:
    """Check everything that can be checked, then train, saving after each norm."""
    norms = list(dict.fromkeys(arguments.norm or map(Norm.parse, _DEFAULT_NORMS)))
    data = datasets.load(arguments.data, seed=arguments.seed, image_size=arguments.image_size)
    batch_size = arguments.batch_size or training.default_batch_size(len(data.train))
    if batch_size > len(data.train):
        raise UserError(
            f"--batch-size {batch_size} is more than the {len(data.train)} training samples"
        )
    epochs = arguments.epochs or training.default_epochs(len(data.train) // batch_size)
    settings = training.Settings(epochs, batch_size, arguments.learning_rate, arguments.seed)
    folder = arguments.out or output.unused_folder(data.name)
    file_names = [_RESULTS, _CURVES, *map(model_file, norms)]
    output.prepare(folder, file_names, overwrite=arguments.overwrite)

    comparison = Comparison(data, settings, norms)
    _introduce(comparison)
    try:
        for norm in norms:
            _train_and_save(norm, comparison, folder)
    finally:
        if comparison.histories:
            print(f"\n{comparison.to_table()}\n\nResults are in {folder}", flush=True)
    if all(history.diverged_in_epoch for history in comparison.histories.values()):
        raise UserError("every norm diverged: try a lower --learning-rate")
    if data.source == "digits":
        print(
            "This set is too small for whitening to win: one test image is worth 0.3 points.\n"
            "For a real comparison, run:\n"
            "  bwkeras train --data fashion-mnist --epochs 5"
        )


def _introduce(comparison: Comparison) -> None:
    data, settings = comparison.data, comparison.settings
    classes = textwrap.shorten(", ".join(map(str, data.classes)), 80, placeholder=" ...")
    print(
        f"{data.name}: {len(data.train):,} training and {len(data.test):,} test samples of shape "
        f"{data.input_shape}\n{len(data.classes):,} classes: {classes}"
    )
    for note in data.notes:
        print(f"Note: {note}.")
    for norm in comparison.norms:
        group_size = min(norm.group_size or _WIDTH, _WIDTH)
        if norm.method != "bn" and settings.batch_size <= group_size:
            print(
                f"Note: {norm.name} whitens {group_size} features from {settings.batch_size} "
                "samples, a singular covariance; a larger batch or smaller group may train better."
            )
    print(
        f"Epochs {settings.epochs}, batch size {settings.batch_size}, "
        f"learning rate {settings.learning_rate:g}, seed {settings.seed}",
        flush=True,
    )


def _train_and_save(norm: Norm, comparison: Comparison, folder: Path) -> None:
    data, settings = comparison.data, comparison.settings
    model = mlp(
        data.input_shape,
        len(data.classes),
        norm.layer,
        width=_WIDTH,
        preprocessing=training.input_scaling(data.train.x),
        seed=settings.seed,
    )
    width = max(len(other.name) for other in comparison.norms)
    with warnings.catch_warnings():
        # The introduction has said this once; the layers would say it across the progress bar.
        warnings.filterwarnings("ignore", "A batch of .* cannot whiten")
        history = training.train(model, data, settings, label=norm.name.rjust(width))
    if history.diverged_in_epoch is None:
        with output.replacing(folder / model_file(norm)) as path:
            model.save(path)
    else:
        # Under --overwrite, an earlier run's model would pass for this one's.
        (folder / model_file(norm)).unlink(missing_ok=True)
    comparison.histories[norm] = history
    with output.replacing(folder / _RESULTS) as path:
        path.write_text(comparison.to_json(), encoding="utf-8")
    with output.replacing(folder / _CURVES) as path:
        plot.curves(comparison).savefig(path)


def _norm(text: str) -> Norm:
    try:
        return Norm.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, received {text!r}")
    return rate
