"""What a recipe provides."""

from collections.abc import Callable
from dataclasses import dataclass

from matplotlib.figure import Figure

from bwkeras._experiments.files import Json

__all__ = ["Claim", "Json", "PaperRecipe", "Table"]

Table = list[list[str]]
"""Rows of cells, the header first."""


@dataclass(frozen=True)
class Claim:
    """A statement of a paper, whether the numbers bear it out, and the numbers that decide it.

    `holds` is None if they do not settle it.
    """

    statement: str
    holds: bool | None
    evidence: str

    def __str__(self) -> str:
        verdict = {True: "holds", False: "fails", None: "unsettled"}[self.holds]
        return f"{verdict}: {self.statement} ({self.evidence})"


@dataclass(frozen=True)
class PaperRecipe:
    """How to rerun one figure or table.

    `measure(settings, seed)` gives the numbers, the only input of the claims, table and figure.
    A recipe that trains has `paper`: what `--scale paper` changes in its settings.
    """

    summary: str
    settings: Json
    measure: Callable[[Json, int], Json]
    claims: Callable[[Json], list[Claim]]
    draw: Callable[[Json], Figure]
    table: Callable[[Json], Table] | None = None
    paper: Json | None = None
