"""Checks of users' arguments, whose errors name the argument, its value and what is allowed."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex

MAX_ENTRIES = 2**28
"""The most entries that a stack of matrices may have: 1 GiB in float32, or one group of 16,384."""

MAX_ITERATIONS = 100
"""ItN has converged long before this, and every step is a part of the graph."""

_AMOUNT = "a finite number, 0 or more"


def refuse(name: str, value: object, allowed: str) -> ValueError:
    return ValueError(f"`{name}` must be {allowed}. Received: {name}={value!r}")


def listing(names: Collection[object], most: int = 5) -> str:
    """The first few of ``names``, for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, list(names)[:most])) + rest


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refuse(name, value, " or ".join(map(repr, choices)))
    return value


def check_number(name: str, value: Any, allowed: str = _AMOUNT, most: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and math.isfinite(value) and 0 <= value <= most):
        raise refuse(name, value, allowed)
    return float(value)


def check_share(name: str, value: Any, allowed: str) -> float | str:
    """``"auto"``, or a number from 0 to 1."""
    is_auto = isinstance(value, str) and value == "auto"
    return "auto" if is_auto else check_number(name, value, allowed, most=1)


def check_count(name: str, value: Any, least: int, most: tuple[int, str] | None = None) -> int:
    """An integer from ``least`` up to ``most``, which is a bound and the words for it."""
    if not (is_integer(value) and value >= least):
        raise refuse(name, value, f"an integer, {least} or more")
    if most and value > most[0]:
        raise refuse(name, value, f"at most {most[1]}")
    return int(value)


def check_axis(axis: Any, shape: Sequence[Any]) -> int:
    """The number of features, which must be known, along ``axis`` of ``shape``."""
    shape = tuple(shape)
    if len(shape) < 2:
        raise ValueError(
            f"The input must have a sample axis and a feature axis. Received: {shape=}"
        )
    if not (is_integer(axis) and -len(shape) <= axis < len(shape)):
        allowed = f"an integer from {-len(shape)} to {len(shape) - 1} for an input of shape {shape}"
        raise refuse("axis", axis, allowed)
    # While PyTorch traces a model for export, lengths are tensors.
    if not (isinstance(shape[axis], int | SupportsIndex) and shape[axis] > 0):
        raise refuse("axis", axis, f"an axis of known, positive length in the input shape {shape}")
    return int(shape[axis])
