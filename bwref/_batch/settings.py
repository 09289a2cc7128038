"""The settings of Algorithm 1, checked once for the functions, the estimator and the layer."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bwref._arrays.checks import (
    MAX_ENTRIES,
    MAX_ITERATIONS,
    check_axis,
    check_choice,
    check_number,
    check_share,
    is_integer,
    refuse,
)
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array
from bwref._arrays.replicas import Replicas
from bwref._matrices.methods import METHODS, canonical_name

DEFAULT_METHOD = "itn-cor"

DEFAULT_GROUP_SIZE = 64
"""That of `BatchWhitening`, and so of the tools. The shapes of stored weights depend on it."""


def default_shrinkage(method: str) -> float | str:
    """What ``shrinkage=None`` means. The paper's methods stay exactly the paper's."""
    return "auto" if method == DEFAULT_METHOD else 0.0


def default_epsilon(method: str) -> float:
    """The ε of the PyTorch and Flax modules.

    A method on the correlation matrix takes that of both frameworks' batch norm, and so treats
    small features as that does. The others take the paper's.
    """
    return 1e-5 if method.endswith("-cor") else 1e-3


@dataclass(frozen=True)
class Settings:
    """Checked settings, with the method's canonical name and plain Python numbers."""

    method: str
    axis: int = -1
    group_size: int | None = None
    epsilon: float = 1e-3
    iterations: int = 5
    shrinkage: float | str | None = 0.0  # None becomes the method's default.
    estimate: str = "covariance"
    momentum: float | str = 0.9
    synchronized: bool = False

    def __post_init__(self) -> None:
        group_size, iterations = self.group_size, self.iterations
        if not is_integer(self.axis):
            raise refuse("axis", self.axis, "one integer")
        if not (group_size is None or (is_integer(group_size) and group_size >= 1)):
            raise refuse("group_size", group_size, "a positive integer, or None for one group")
        if not (is_integer(iterations) and 1 <= iterations <= MAX_ITERATIONS):
            raise refuse("iterations", iterations, f"an integer from 1 to {MAX_ITERATIONS}")
        method = canonical_name(self.method)
        shrinkage = default_shrinkage(method) if self.shrinkage is None else self.shrinkage
        checked = {
            "method": method,
            "axis": int(self.axis),
            "group_size": None if group_size is None else int(group_size),
            "epsilon": check_number("epsilon", self.epsilon),
            "iterations": int(iterations),
            "estimate": check_choice("estimate", self.estimate, ("covariance", "whitening")),
            "momentum": check_share("momentum", self.momentum, "a number from 0 to 1, or 'auto'"),
            "shrinkage": check_share(
                "shrinkage", shrinkage, "a number from 0 to 1, 'auto' or None"
            ),
            "synchronized": bool(self.synchronized),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def needs_steering(self) -> bool:
        """Whether a layer must remember its recent batches, in a variable beside its statistics."""
        # Any shrinkage, since `convert` may turn "auto" into a number once the layer is built.
        return self.momentum == "auto" or self.shrinkage != 0

    def groups(self, shape: Sequence[Any]) -> Groups:
        """The groups for an input of ``shape``."""
        return self.groups_of(check_axis(self.axis, shape))

    def groups_of(self, features: int) -> Groups:
        size = 1 if METHODS[self.method].diagonal else min(self.group_size or features, features)
        if features * size > MAX_ENTRIES:
            largest = max(1, MAX_ENTRIES // features)
            allowed = f"at most {largest} for {features} features, so that their matrices fit"
            raise refuse("group_size", self.group_size, f"{allowed} in {MAX_ENTRIES:,} entries")
        return Groups(features, size)


checked_once = lru_cache(256, typed=True)(Settings)
"""`Settings` for a layer, which reads its attributes anew in each step since users may set them."""


def static_samples(
    settings: Settings, shape: Sequence[Any], replicas: Replicas | None = None
) -> tuple[int, bool]:
    """How many samples a batch of ``shape`` has at least, and whether that is their number."""
    lengths = list(shape)
    del lengths[settings.axis]
    known = [length for length in lengths if isinstance(length, int)]
    copies = replicas.count if replicas and settings.synchronized else 1
    return math.prod(known) * copies, len(known) == len(lengths)


def too_few_samples(settings: Settings, size: int) -> int:
    """The largest batch that a layer with groups of ``size`` warns of."""
    if size == 1 or settings.shrinkage in ("auto", 1):
        return 0
    # A few iterations hardly amplify what a singular covariance lacks. In groups of 64, ItN has
    # trained as well as a tuned batch norm on batches of 32, and worse on 16.
    gentle = settings.method in ("itn", "itn-cor") and settings.iterations <= 5
    return min(size, 16) if gentle else size


def few_samples_for_layer(
    settings: Settings, shape: Sequence[Any], replicas: Replicas | None = None
) -> str | None:
    """What a layer should warn of if it trains on batches of ``shape``."""
    (count, known), size = static_samples(settings, shape, replicas), settings.groups(shape).size
    few = known and 0 < count <= too_few_samples(settings, size)
    return few_samples_message(count, size) if few else None


def few_samples_message(count: object, size: int) -> str:
    return (
        f"A batch of {count} samples cannot whiten groups of {size} features: its covariance is "
        "singular, so training is noisy and differs from inference. Use a smaller `group_size`, "
        "well below the number of samples, or a larger batch, or `shrinkage='auto'`."
    )


def warn_if_few_samples(settings: Settings, shape: Sequence[Any]) -> None:
    """Warn the caller's caller if a batch of ``shape`` cannot have a covariance of full rank."""
    (count, known), size = static_samples(settings, shape), settings.groups(shape).size
    if known and 0 < count <= size > 1 and not settings.shrinkage:
        warnings.warn(few_samples_message(count, size), stacklevel=3)


def check_mask(settings: Settings, x: Array, mask: Array | None) -> None:
    if mask is None:
        return
    positions, shape = list(x.shape), tuple(mask.shape)
    del positions[settings.axis]
    clash = any(
        isinstance(have, int) and isinstance(need, int) and have not in (1, need)
        for have, need in zip(shape, positions, strict=False)
    )
    if clash or len(shape) > len(positions):
        allowed = f"{tuple(positions)}, the input's without axis {settings.axis}, or its first axes"
        raise refuse("mask.shape", shape, allowed)
