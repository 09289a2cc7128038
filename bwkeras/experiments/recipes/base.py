"""What a recipe provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

Json = dict[str, Any]


@dataclass(frozen=True)
class Claim:
    """A statement of a paper, whether the numbers bear it out, and the numbers that decide it."""

    statement: str
    holds: bool
    evidence: str


@dataclass(frozen=True)
class Recipe:
    """`measure(settings, seed)` gives the numbers, the only input of the claims and figure."""

    summary: str
    settings: Json
    measure: Callable[[Json, int], Json]
    claims: Callable[[Json], list[Claim]]
    draw: Callable[[Json], Figure]
