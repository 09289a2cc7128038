"""Changes that the user makes to a recipe's settings, checked before anything is trained."""

import json
import math
from collections.abc import Callable
from typing import Any

from bwkeras._experiments.catalog import FEATURE_NOTES
from bwkeras._experiments.errors import UserError
from bwkeras._experiments.recipes.base import Json
from bwkeras._experiments.training.devices import POLICIES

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


def check(name: str, value: Any) -> None:
    allowed, accepts = _RULES.get(name, _integer(1))
    if not accepts(value):
        raise UserError(f"{name} must be {allowed}, received {json.dumps(value)}")


def shortened(settings: Json, steps: int) -> Json:
    """Settings for a trial: one seed, and one epoch of a few steps."""
    changes = {name: 1 for name in settings if name.endswith("epochs")}
    changes |= {"seeds": 1, "steps": steps, "classifier_steps": steps, "score_samples": 16 * steps}
    return {name: changes.get(name, value) for name, value in settings.items()}
