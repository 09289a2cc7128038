"""The settings of Algorithm 1, checked once for the functions, the estimator and the layer."""

import math
import numbers
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from bwref._groups import Groups
from bwref._methods import METHODS, Method, canonical_name

MAX_ENTRIES = 2**28
"""The most entries that a stack of matrices may have: 1 GiB in float32, or one group of 16,384."""

MAX_ITERATIONS = 100
"""ItN has converged long before this, and every step is a part of the graph."""


def refuse(name: str, value: object, allowed: str) -> ValueError:
    return ValueError(f"`{name}` must be {allowed}. Received: {name}={value!r}")


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refuse(name, value, " or ".join(map(repr, choices)))
    return value


def check_number(name: str, value: Any, allowed: str, most: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and math.isfinite(value) and 0 <= value <= most):
        raise refuse(name, value, allowed)
    return float(value)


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
    if not (isinstance(shape[axis], SupportsIndex) and shape[axis] > 0):
        raise refuse("axis", axis, f"an axis of known, positive length in the input shape {shape}")
    return int(shape[axis])


@dataclass(frozen=True)
class Settings:
    """Checked settings, with the method's canonical name and plain Python numbers."""

    method: str
    axis: int = -1
    group_size: int | None = None
    epsilon: float = 1e-3
    iterations: int = 5
    estimate: str = "covariance"
    momentum: float = 0.9

    def __post_init__(self) -> None:
        group_size, iterations = self.group_size, self.iterations
        if not is_integer(self.axis):
            raise refuse("axis", self.axis, "one integer")
        if not (group_size is None or (is_integer(group_size) and group_size >= 1)):
            raise refuse("group_size", group_size, "a positive integer, or None for one group")
        if not (is_integer(iterations) and 1 <= iterations <= MAX_ITERATIONS):
            raise refuse("iterations", iterations, f"an integer from 1 to {MAX_ITERATIONS}")
        checked = {
            "method": canonical_name(self.method),
            "axis": int(self.axis),
            "group_size": None if group_size is None else int(group_size),
            "epsilon": check_number("epsilon", self.epsilon, "a finite number, 0 or more"),
            "iterations": int(iterations),
            "estimate": check_choice("estimate", self.estimate, ("covariance", "whitening")),
            "momentum": check_number("momentum", self.momentum, "a number from 0 to 1", most=1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def kernel(self) -> Method:
        return METHODS[self.method]

    def groups(self, shape: Sequence[Any]) -> Groups:
        """The groups for an input of ``shape``."""
        features = check_axis(self.axis, shape)
        size = 1 if self.kernel.diagonal else min(self.group_size or features, features)
        if features * size > MAX_ENTRIES:
            largest = max(1, MAX_ENTRIES // features)
            allowed = f"at most {largest} for {features} features, so that their matrices fit"
            raise refuse("group_size", self.group_size, f"{allowed} in {MAX_ENTRIES:,} entries")
        return Groups(features, size)


def warn_if_few_samples(count: Any, groups: Groups, *, stacklevel: int) -> bool:
    """Warn, and say so, if a batch of static size cannot have a covariance of full rank."""
    if not (isinstance(count, int) and 0 < count <= groups.size and groups.size > 1):
        return False
    warnings.warn(
        f"A batch of {count} samples cannot whiten groups of {groups.size} features: its "
        "covariance is singular, so training is noisy and differs from inference. Use a smaller "
        "`group_size`, well below the number of samples, or a larger batch.",
        stacklevel=stacklevel + 1,
    )
    return True
