"""`bwkeras reproduce`."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from bwkeras._experiments import files
from bwkeras._experiments.errors import UserError
from bwkeras._experiments.files import versions
from bwkeras._experiments.recipes import RECIPES, overrides
from bwkeras._experiments.recipes.base import Json
from bwref.internal import tables

FORMAT_VERSION = 1
_SETTING_FLAGS = ("data", "seeds", "features", "runs")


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
    folder = arguments.out or files.unused_folder(names[0] if len(names) == 1 else "reproduced")
    # An interrupted command can be given again: what it had finished comes out the same.
    new = [name for name in names if not _is_result_of(folder / f"{name}.json", settings[name])]
    file_names = [f"{name}.{suffix}" for name in new for suffix in ("json", "png")]
    files.prepare(folder, file_names, overwrite=arguments.overwrite)
    for name in names:
        _reproduce(name, settings[name], folder)
    print(f"Results are in {folder}")


def _settings(names: list[str], arguments: argparse.Namespace) -> dict[str, Json]:
    """Each recipe's settings, as the flags change them."""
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
        overrides.check(key, value)
    return chosen


def _is_result_of(path: Path, settings: Json) -> bool:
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
    lines = tables.markdown(recipe.table(numbers)) if recipe.table else []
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
    files.write_json(folder / f"{name}.json", document)
    files.write(folder / f"{name}.png", recipe.draw(numbers).savefig)
