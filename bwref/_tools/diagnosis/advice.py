"""The rule that suggests a method and a group size. The manual has the evidence for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from bwref._batch.settings import DEFAULT_GROUP_SIZE, DEFAULT_METHOD
from bwref._naming import published_as
from bwref._tools.diagnosis.conditioning import Conditioning

MAX_NOISE = 0.35
MIN_CONDITION = 4

_REDUNDANT = 1.5
"""Standardized features have this variance along their axes if they span two thirds as many."""


def rule(max_noise: float, max_group_size: int | None) -> str:
    """`suggest` in words."""
    size = f"group size up to {max_group_size}" if max_group_size else "group size"
    return (
        f"Suggested: ItN with the largest {size} whose relative SND is at most {max_noise}. BN "
        "stays if none is, or if standardizing alone brings the condition number below "
        f"{MIN_CONDITION}."
    )


@published_as("bwref.advice")
@dataclass(frozen=True)
class Candidate:
    """The SND of a method and group size, and that over the length of its output."""

    method: str
    group_size: int
    snd: float
    relative_snd: float


@published_as("bwref.advice")
@dataclass(frozen=True)
class Suggestion:
    """Arguments for `BatchWhitening`, which part of the rule chose them, and what they reach."""

    method: str
    group_size: int
    reason: str
    condition: float | None = None  # The pickles of versions 0.1 and 0.2 lack it.


def judged(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates of the method that the rule goes by, by rising group size."""
    # A report that version 0.1 stored went by "itn".
    return [each for each in candidates if each.method in (DEFAULT_METHOD, "itn")]


def suggest(
    candidates: Sequence[Candidate], standardized: Conditioning, *, feels_dropout: bool
) -> Suggestion:
    if feels_dropout:
        return Suggestion("bn", 1, "whitening would amplify the shift that dropout causes")
    is_redundant = standardized.mean_variance >= _REDUNDANT
    if standardized.condition < MIN_CONDITION and not is_redundant:
        return Suggestion("bn", 1, "the features are hardly correlated")
    start = "the features are redundant, " if is_redundant else ""
    own = [each for each in judged(candidates) if each.group_size <= DEFAULT_GROUP_SIZE]
    quiet = [each for each in own if each.relative_snd <= MAX_NOISE]
    if not quiet:
        reason = "even the smallest groups are too noisy at this batch size"
        return Suggestion("bn", 1, f"{start}but {reason}" if start else reason)
    best = max(quiet, key=lambda each: each.group_size)
    reason = "these groups are quiet enough" if best is own[-1] else "larger groups are too noisy"
    return Suggestion(best.method, best.group_size, f"{start}and {reason}" if start else reason)
