"""Rerun a figure of the papers, and check their claims against its numbers."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from bwkeras.experiments import flags, output
from bwkeras.experiments.errors import UserError
from bwkeras.experiments.recipes import RECIPES
from bwkeras.experiments.results import versions

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `bwkeras reproduce`."""
    parser.add_argument("recipes", nargs="*", type=_name, metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--list", action="store_true", help="describe the recipes, and run none")
    flags.add_seed(parser, "the data and the batches")
    flags.add_output(parser, "NAME.png and NAME.json")


def run(arguments: argparse.Namespace) -> None:
    """Run each recipe in turn, saving as it finishes."""
    if arguments.list:
        width = max(map(len, RECIPES))
        for name, recipe in RECIPES.items():
            print(f"{name:{width}}  {recipe.summary}")
        return
    names = list(dict.fromkeys(arguments.recipes))
    if not names:
        raise UserError(f"name one or more of {', '.join(RECIPES)}, or pass --list")
    folder = arguments.out or output.unused_folder(names[0] if len(names) == 1 else "reproduced")
    files = [f"{name}.{suffix}" for name in names for suffix in ("json", "png")]
    output.prepare(folder, files, overwrite=arguments.overwrite)
    for name in names:
        _reproduce(name, arguments.seed, folder)
    print(f"Results are in {folder}")


def _reproduce(name: str, seed: int, folder: Path) -> None:
    recipe = RECIPES[name]
    print(f"{name}: {recipe.summary}", flush=True)
    numbers = recipe.measure(recipe.settings, seed)
    claims = recipe.claims(numbers)
    for claim in claims:
        verdict = "holds" if claim.holds else "DOES NOT HOLD"
        print(f"  {verdict}: {claim.statement} ({claim.evidence})", flush=True)
    document = {
        "format_version": FORMAT_VERSION,
        "recipe": name,
        "settings": {**recipe.settings, "seed": seed},
        "versions": versions(),
        "claims": list(map(asdict, claims)),
        "numbers": numbers,
    }
    with output.replacing(folder / f"{name}.json") as path:
        path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    with output.replacing(folder / f"{name}.png") as path:
        recipe.draw(numbers).savefig(path)


def _name(text: str) -> str:
    if text.lower() not in RECIPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(RECIPES)}")
    return text.lower()
