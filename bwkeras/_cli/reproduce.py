"""`bwkeras reproduce`."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bwkeras._experiments import UserError, files
from bwkeras._experiments.catalog import FEATURE_NOTES
from bwkeras._experiments.files import Json, versions
from bwkeras._experiments.recipes import RECIPES
from bwkeras._experiments.training.devices import POLICIES
from bwref.internal import tables

FORMAT_VERSION = 1
_SETTING_FLAGS = ("data", "seeds", "features", "runs")

Rule = tuple[str, Callable[[Any], bool]]
"""What a setting must be, in words and as a test."""


def _integer(least: int) -> Rule:
    return f"an integer from {least}", lambda value: type(value) is int and value >= least


def _number(below: float = math.inf) -> Rule:
    allowed = "a number from 0" + (f" and below {below}" if below < math.inf else "")
    return allowed, lambda value: type(value) in (int, float) and 0 <= value < below


def _choice(*choices: Any) -> Rule:
    return " or ".join(map(json.dumps, choices)), lambda value: value in choices


def _list(rule: Rule) -> Rule:
    return f"a list, each {rule[0]}", lambda v: type(v) is list and bool(v) and all(map(rule[1], v))


def _is_adam(value: Any) -> bool:
    rules = (_number(1), _number(1), _integer(1))
    triple = type(value) is list and len(value) == 3
    return triple and all(rule[1](part) for rule, part in zip(rules, value, strict=True))


_TEXT: Rule = ("text", lambda value: isinstance(value, str))
# Any other setting must be a positive integer.
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("data", "runs"), _TEXT),
    **dict.fromkeys(("learning_rate", "weight_decay", "drop_factor"), _number()),
    **dict.fromkeys(("augment", "streamed"), _choice(True, False)),
    **dict.fromkeys(("widths", "group_sizes"), _list(_integer(1))),
    **dict.fromkeys(("batch_size", "score_samples"), _integer(2)),
    **dict.fromkeys(("width", "dcgan_width"), _integer(8)),
    "resnet_width": _integer(16),
    "batch_sizes": _list(_integer(2)),
    "learning_rates": _list(_number()),
    "drops": _list(_number(1)),
    "sgd_momentum": _number(1),
    "adams": _list(("[β₁, β₂, n_dis]", _is_adam)),
    "loss": _choice("hinge", "non_saturating"),
    "policy": _choice(*POLICIES),
    "features": _choice(*FEATURE_NOTES),
}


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
    """Each recipe's settings, as the flags change them, checked before anything is trained."""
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
                settings = _shortened(settings, arguments.steps)
            known |= settings.keys()
            settings = {key: changes.get(key, value) for key, value in settings.items()}
            settings["scale"] = arguments.scale
        chosen[name] = {**settings, "seed": arguments.seed}
    for key, value in changes.items():
        if key not in known:
            raise UserError(f"{key} is not a setting of a recipe here that trains (see --list)")
        allowed, accepts = _RULES.get(key, _integer(1))
        if not accepts(value):
            raise UserError(f"{key} must be {allowed}, received {json.dumps(value)}")
    return chosen


def _shortened(settings: Json, steps: int) -> Json:
    """Settings for a trial: one seed, and one epoch of a few steps."""
    changes = {name: 1 for name in settings if name.endswith("epochs")}
    changes |= {"seeds": 1, "steps": steps, "classifier_steps": steps, "score_samples": 16 * steps}
    return {name: changes.get(name, value) for name, value in settings.items()}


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
