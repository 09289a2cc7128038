"""Flags that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

from bwkeras.experiments import datasets


def integer(minimum: int) -> Callable[[str], int]:
    """Return an argument type for integers from `minimum` up."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, received {text}")
        return int(text)

    return integer


def add_seed(parser: argparse.ArgumentParser, fixed: str) -> None:
    """Declare `--seed`, which fixes what `fixed` names."""
    parser.add_argument(
        "--seed", type=integer(0), default=0, metavar="N", help=f"fixes {fixed} (default: 0)"
    )


def add_image_size(parser: argparse.ArgumentParser) -> None:
    """Declare `--image-size`."""
    parser.add_argument(
        "--image-size",
        type=integer(1),
        metavar="N",
        help="resize a folder's images to N x N (default: their commonest size, shrunk to fit "
        f"{datasets.DEFAULT_IMAGE_SIDE} x {datasets.DEFAULT_IMAGE_SIDE})",
    )


def add_output(parser: argparse.ArgumentParser, contents: str) -> None:
    """Declare `--out` and `--overwrite`."""
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FOLDER",
        help=f"for {contents} (default: a new folder under runs/)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the files of an earlier run in --out"
    )
