"""Rerun a figure or table of the papers, and check their claims against its numbers."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bwkeras.experiments import flags, output
from bwkeras.experiments.errors import UserError
from bwkeras.experiments.recipes import RECIPES, overrides
from bwkeras.experiments.recipes.base import Json, Table
from bwkeras.experiments.results import versions
from bwkeras.experiments.runs.features import NOTES

FORMAT_VERSION = 1
_SETTING_FLAGS = ("data", "seeds", "features", "runs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `bwkeras reproduce`."""
    parser.add_argument("recipes", nargs="*", type=_name, metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument(
        "--list",
        action="store_true",
        help="describe the recipes, or the settings of those named, and run none",
    )
    flags.add_seed(parser, "the data, the batches and the initial weights")
    flags.add_output(parser, "NAME.png and NAME.json")
    add = parser.add_argument_group("for the recipes that train").add_argument
    add(
        "--scale",
        choices=("small", "paper"),
        default="small",
        help="minutes on a CPU, or the paper's settings and data (default: small)",
    )
    add("--data", help="as for train (default: fashion-mnist, or the paper's)")
    add("--seeds", type=flags.integer(1), metavar="N", help="how many, counting up from --seed")
    add("--steps", type=flags.integer(1), metavar="N", help="a trial: stop each run after N steps")
    add(
        "--features",
        choices=NOTES,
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


def run(arguments: argparse.Namespace) -> None:
    """Run each recipe in turn, saving as it finishes."""
    names = list(dict.fromkeys(arguments.recipes))
    if not names and not arguments.list:
        raise UserError(f"name one or more of {', '.join(RECIPES)}, or pass --list")
    settings = _settings(names, arguments)
    if arguments.list:
        width = max(map(len, RECIPES))
        for name in names or RECIPES:
            print(f"{name:{width}}  {RECIPES[name].summary}")
            for key, value in settings.get(name, {}).items():
                print(f"  {key}={json.dumps(value, separators=(',', ':'))}")
        return
    folder = arguments.out or output.unused_folder(names[0] if len(names) == 1 else "reproduced")
    # An interrupted command can be given again: what it had finished comes out the same.
    new = [name for name in names if not _holds(folder / f"{name}.json", settings[name])]
    files = [f"{name}.{suffix}" for name in new for suffix in ("json", "png")]
    output.prepare(folder, files, overwrite=arguments.overwrite)
    for name in names:
        _reproduce(name, settings[name], folder)
    print(f"Results are in {folder}")


def _settings(names: list[str], arguments: argparse.Namespace) -> dict[str, Json]:
    changes = {
        flag: value for flag in _SETTING_FLAGS if (value := getattr(arguments, flag)) is not None
    }
    changes |= dict(arguments.set)
    chosen, known = {}, set[str]()
    for name in names:
        settings, paper = RECIPES[name].settings, RECIPES[name].paper
        if paper is not None:
            settings = settings | (paper if arguments.scale == "paper" else {})
            if arguments.steps:
                settings = overrides.shortened(settings, arguments.steps)
            known |= settings.keys()
            settings = {key: changes.get(key, value) for key, value in settings.items()}
            settings["scale"] = arguments.scale
        chosen[name] = {**settings, "seed": arguments.seed}
    for key, value in changes.items():
        if key not in known:
            raise UserError(f"{key} is not a setting of a recipe here that trains (see --list)")
        try:
            overrides.check(key, value)
        except ValueError as error:
            raise UserError(str(error)) from error
    return chosen


def _holds(path: Path, settings: Json) -> bool:
    """Whether `path` is the result of these settings and versions."""
    try:
        document = json.loads(path.read_bytes())
        return bool((document["settings"], document["versions"]) == (settings, versions()))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _reproduce(name: str, settings: Json, folder: Path) -> None:
    recipe = RECIPES[name]
    print(f"{name}: {recipe.summary}", flush=True)
    numbers = recipe.measure(settings, settings["seed"])
    claims = recipe.claims(numbers)
    lines = _markdown(recipe.table(numbers)) if recipe.table else []
    lines += [f"{numbers['note']}."] if numbers.get("note") else []
    print(*(f"  {line}" for line in (*lines, *claims)), sep="\n", flush=True)
    document = {
        "format_version": FORMAT_VERSION,
        "recipe": name,
        "settings": settings,
        "versions": versions(),
        "claims": list(map(asdict, claims)),
        "numbers": numbers,
    }
    output.write_json(folder / f"{name}.json", document)
    with output.replacing(folder / f"{name}.png") as path:
        recipe.draw(numbers).savefig(path)


def _markdown(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


def _name(text: str) -> str:
    if text.lower() not in RECIPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(RECIPES)}")
    return text.lower()


def _setting(text: str) -> tuple[str, Any]:
    try:
        return overrides.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
