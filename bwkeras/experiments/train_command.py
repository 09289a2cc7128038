"""Train one of the paper's classifiers once per norm, and compare the results."""

import argparse
import math
import textwrap
from pathlib import Path

from bwkeras.experiments import datasets, feeds, flags, output, plot, training
from bwkeras.experiments.errors import UserError
from bwkeras.experiments.networks import WIDTHS, Network
from bwkeras.experiments.norms import Norm
from bwkeras.experiments.results import Comparison, model_file

_DEFAULT_NORMS = ("bn", "zca-16", "cd-16", "itn-64")
# The paper's batch size, learning rate and momentum.
_MLP_SGD, _CONVOLUTIONAL_SGD = (training.PAPER_BATCH_SIZE, 1.0, 0.0), (256, 0.1, 0.9)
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
        "--model", type=str.lower, choices=WIDTHS, default="mlp", help="(default: mlp)"
    )
    parser.add_argument(
        "--width",
        type=flags.integer(1),
        metavar="N",
        help="of the first layer (default: 256 for the MLP, and 64 for the others)",
    )
    parser.add_argument(
        "--placement",
        type=str.upper,
        choices=("A", "B", "C"),
        help="a ResNet's whitening: the stem; also the features; also each block (default: A)",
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
        help="(default: 1024 for the MLP and 256 for the others, or less on a small data set)",
    )
    parser.add_argument(
        "--learning-rate",
        type=_rate,
        metavar="RATE",
        help="of SGD (default: 1 for the MLP; 0.1 with momentum 0.9 for the others)",
    )
    flags.add_image_size(parser)
    flags.add_seed(parser, "the initial weights, the batches and any split")
    flags.add_output(parser, f"{_RESULTS}, {_CURVES} and the models")


def run(arguments: argparse.Namespace) -> None:
    """Check everything that can be checked, then train, saving after each norm."""
    norms = list(dict.fromkeys(arguments.norm or map(Norm.parse, _DEFAULT_NORMS)))
    name = arguments.model
    if arguments.placement and not name.startswith("resnet"):
        raise UserError("--placement applies only to --model resnet18 and resnet50")
    network = Network(name, arguments.width or WIDTHS[name], arguments.placement or "A")
    data = datasets.load(arguments.data, seed=arguments.seed, image_size=arguments.image_size)
    if name != "mlp":
        feeds.require_images(data)
    largest, rate, momentum = _MLP_SGD if name == "mlp" else _CONVOLUTIONAL_SGD
    batch_size = arguments.batch_size or training.default_batch_size(len(data.train), largest)
    if batch_size > len(data.train):
        raise UserError(
            f"--batch-size {batch_size} is more than the {len(data.train)} training samples"
        )
    epochs = arguments.epochs or training.default_epochs(len(data.train) // batch_size)
    rate = arguments.learning_rate or rate
    settings = training.Settings(epochs, batch_size, rate, arguments.seed, momentum)
    folder = arguments.out or output.unused_folder(data.name)
    file_names = [_RESULTS, _CURVES, *map(model_file, norms)]
    output.prepare(folder, file_names, overwrite=arguments.overwrite)

    comparison = Comparison(data, settings, norms, network)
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
    width = comparison.network.width
    # In a convolution every position is a sample.
    for norm in comparison.norms if comparison.network.model == "mlp" else ():
        group_size = min(norm.group_size or width, width)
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
    feed, settings = feeds.InMemory(comparison.data), comparison.settings
    model = comparison.network.build(
        feed.shape, feed.num_classes, norm, feed.scaling(), settings.seed
    )
    width = max(len(other.name) for other in comparison.norms)
    history = training.train(model, feed, settings, label=norm.name.rjust(width))
    if history.diverged_in_epoch is None:
        with output.replacing(folder / model_file(norm)) as path:
            model.save(path)
    else:
        # Under --overwrite, an earlier run's model would pass for this one's.
        (folder / model_file(norm)).unlink(missing_ok=True)
    comparison.histories[norm] = history
    output.write_json(folder / _RESULTS, comparison.document())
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
