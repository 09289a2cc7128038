"""Every command's flags. Reading them loads no framework."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from bwkeras._experiments import UserError, catalog
from bwkeras._experiments.training.norms import NormSpec

_COMMANDS = {
    "compare": "Find whether whitening beats a tuned batch norm on a model, and at which rate.",
    "train": "Train one of the paper's classifiers once per norm, and compare the results.",
    "diagnose": "Measure what a saved model's norm layers see, and suggest a whitening for each.",
    "reproduce": "Rerun a figure or table of the papers, and check their claims against its "
    "numbers.",
}
_DETAILS = {
    "train": "As in the paper, all norms get the same initial weights, batches and constant rate. "
    "That overstates whitening's lead, so choose a norm with compare. The norms have a momentum of "
    "0.9, and an epsilon of 1e-5 for bn, itn and itn-cor, or else 1e-3. Every batch is full. The "
    "files are written after each norm, and one that diverges does not stop the others. A saved "
    "model maps the training set's range to [-1, 1], and returns logits in the order of the "
    "classes in results.json. Subtract any input_shift given there from its input. The errors and "
    "accuracies there are fractions.",
    "reproduce": "A run is trained again only if you delete its folder under --runs. After an "
    "interruption, the same command goes on from the last epoch. At the paper's scale, the ResNets "
    "need ImageNet in the folders train/CLASS and val/CLASS. TensorFlow and JAX train on all GPUs, "
    "and PyTorch on one, in mixed_bfloat16 if they have that type.",
}
_NORMS = (
    "METHOD or METHOD-GROUPSIZE, where METHOD is bn, pca, zca, cd, itn, pca-cor, zca-cor or itn-cor"
)


class UsageError(UserError):
    """A bad flag."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see '{self.prog} --help')")


def build() -> argparse.ArgumentParser:
    """The parser. It sets `command` to the name of the module here whose `run` does the work."""
    parser = _Parser(prog="bwkeras", description="Experiments with batch whitening.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    adders = (_add_compare, _add_train, _add_diagnose, _add_reproduce)
    for (name, summary), add_flags in zip(_COMMANDS.items(), adders, strict=True):
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=_DETAILS.get(name)
        )
        command.set_defaults(command=name)
        add_flags(command)
    return parser


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        type=Path,
        nargs="?",
        metavar="MODEL.keras",
        help="a compiled classifier with BatchNormalization (default: a built-in example)",
    )
    parser.add_argument(
        "--data",
        help="anything that `bwkeras train` takes; values are passed on unscaled, and its test "
        "part validates",
    )
    parser.add_argument(
        "--norm",
        nargs="+",
        action="extend",
        type=_norm,
        help=f"the candidates, each {_NORMS} (default: itn-cor-64)",
    )
    parser.add_argument(
        "--layers",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the batch norms that the candidates replace: their names, or ends for the first and "
        "the last (default: all)",
    )
    parser.add_argument(
        "--epochs", type=_integer(1), metavar="N", help="the length of each run (default: 5)"
    )
    parser.add_argument(
        "--batch-size", type=_integer(2), metavar="N", help="the samples in a step (default: 32)"
    )
    parser.add_argument(
        "--rate-factors",
        nargs="+",
        type=_factor,
        metavar="FACTOR",
        help="multiples of the model's learning rate (default: 1/3 1 3 10)",
    )
    parser.add_argument(
        "--max-extra-rates",
        type=_integer(0),
        metavar="N",
        help="the most rates to add for a norm whose best is at the edge of the grid (default: 4)",
    )
    parser.add_argument(
        "--seeds", type=_integer(1), metavar="N", help="how often to repeat each run (default: 1)"
    )
    _add_image_size(parser)
    _add_seed(parser, "any split of the data")
    _add_output(parser, "comparison.json and comparison.png")


def _factor(text: str) -> float:
    """A number, or a fraction such as 1/3."""
    numerator, slash, denominator = text.partition("/")
    return _rate(numerator) / (_rate(denominator) if slash else 1)


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        default="digits",
        help=f"{', '.join(catalog.DATA_SETS)}, a folder of IDX files, an .npz file, or a folder of "
        "images by class (default: digits, which needs no download)",
    )
    parser.add_argument(
        "--model",
        type=str.lower,
        choices=catalog.WIDTHS,
        default="mlp",
        help="the network (default: mlp)",
    )
    parser.add_argument(
        "--width",
        type=_integer(1),
        metavar="N",
        help="the first layer's features (default: 256 for the MLP, and 64 for the others)",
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
        help=f"{_NORMS} (default: {' '.join(catalog.DEFAULT_NORMS)})",
    )
    parser.add_argument(
        "--epochs",
        type=_integer(1),
        metavar="N",
        help=f"the length of each run (default: {catalog.DEFAULT_EPOCHS}, or enough for 100 steps)",
    )
    parser.add_argument(
        "--batch-size",
        type=_integer(2),
        metavar="N",
        help="the samples in a step (default: 1024 for the MLP and 256 for the others, or less on "
        "a small data set)",
    )
    parser.add_argument(
        "--learning-rate",
        type=_rate,
        metavar="RATE",
        help="SGD's rate (default: 1 for the MLP; 0.1 with momentum 0.9 for the others)",
    )
    _add_image_size(parser)
    _add_seed(parser, "the initial weights, the batches and any split")
    _add_output(parser, "results.json, curves.png and the models")


def _norm(text: str) -> NormSpec:
    try:
        return NormSpec.parse(text)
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


def _add_diagnose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.keras", help="a saved Keras model")
    parser.add_argument(
        "--data",
        required=True,
        help="an .npy file of the model's inputs, or anything that `bwkeras train` takes; "
        "values are passed on unscaled",
    )
    parser.add_argument(
        "--batch-size",
        type=_integer(2),
        default=32,
        metavar="N",
        help="the batch size of training, on which the noise depends (default: 32, as in `fit`)",
    )
    _add_image_size(parser)
    _add_seed(parser, "the batches")
    _add_output(parser, "diagnosis.json, diagnosis.html, diagnosis.png")


def _add_reproduce(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipes", nargs="*", type=_name, metavar="NAME", help=", ".join(catalog.RECIPE_NAMES)
    )
    parser.add_argument(
        "--list",
        action="store_true",
        help="describe the recipes, or the settings of those named, and run none",
    )
    _add_seed(parser, "the data, the batches and the initial weights")
    _add_output(parser, "NAME.png and NAME.json")
    add = parser.add_argument_group("for the recipes that train").add_argument
    add(
        "--scale",
        choices=("small", "paper"),
        default="small",
        help="minutes on a CPU, or the paper's settings and data (default: small)",
    )
    add("--data", help="as for train (default: the recipe's, which --list shows)")
    add("--seeds", type=_integer(1), metavar="N", help="how many seeds, counting up from --seed")
    add("--steps", type=_integer(1), metavar="N", help="a trial: stop each run after N steps")
    add(
        "--features",
        choices=catalog.FEATURE_NOTES,
        help="what scores a GAN (default: classifier; inception at the paper's scale)",
    )
    add(
        "--runs",
        metavar="FOLDER",
        help="where runs are kept, and resumed from (default: runs/trained)",
    )
    add(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        type=_setting,
        metavar="NAME=VALUE",
        help="change a setting that --list shows",
    )


def _name(text: str) -> str:
    if text.lower() not in catalog.RECIPE_NAMES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one of {', '.join(catalog.RECIPE_NAMES)}"
        )
    return text.lower()


def _setting(text: str) -> tuple[str, Any]:
    """Read `NAME=VALUE`, where the value is JSON or a bare word.

    >>> _setting("widths=[8, 16]"), _setting("loss=hinge")
    (('widths', [8, 16]), ('loss', 'hinge'))
    """
    name, equals, written = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(written)
    except ValueError:
        return name, written


def _integer(minimum: int) -> Callable[[str], int]:
    """Return an argument type for integers from `minimum` up."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, received {text}")
        return int(text)

    return integer


def _add_seed(parser: argparse.ArgumentParser, fixed: str) -> None:
    """Declare `--seed`, which fixes what `fixed` names."""
    parser.add_argument(
        "--seed", type=_integer(0), default=0, metavar="N", help=f"fixes {fixed} (default: 0)"
    )


def _add_image_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image-size",
        type=_integer(1),
        metavar="N",
        help="resize a folder's images to N x N (default: their commonest size, shrunk to fit "
        f"{catalog.DEFAULT_IMAGE_SIDE} x {catalog.DEFAULT_IMAGE_SIDE})",
    )


def _add_output(parser: argparse.ArgumentParser, contents: str) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FOLDER",
        help=f"where to write {contents} (default: a new folder under runs/)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the files of an earlier run in --out"
    )
