"""The rule that suggests a method and a group size. The manual has the evidence for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from bwref._batch.defaults import DEFAULT_METHOD

MAX_NOISE = 0.35
MIN_CONDITION = 4


def rule(max_noise: float) -> str:
    """`suggest` in words."""
    return (
        f"Suggested: ItN with the largest group size whose relative SND is at most {max_noise}. BN "
        "stays if none is, or if standardizing alone brings the condition number below "
        f"{MIN_CONDITION}."
    )


@dataclass(frozen=True)
class Candidate:
    """The SND of a method and group size, and that over the length of its output."""

    method: str
    group_size: int
    snd: float
    relative_snd: float


@dataclass(frozen=True)
class Suggestion:
    """Arguments for `BatchWhitening`, and which part of the rule chose them."""

    method: str
    group_size: int
    reason: str


def judged(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates that the rule chooses among, by rising group size."""
    # A report that version 0.1 stored went by "itn".
    return [each for each in candidates if each.method in (DEFAULT_METHOD, "itn")]


def suggest(
    candidates: Sequence[Candidate], standardized_condition: float, *, feels_dropout: bool
) -> Suggestion:
    if feels_dropout:
        return Suggestion("bn", 1, "whitening would amplify the shift that dropout causes")
    if standardized_condition < MIN_CONDITION:
        return Suggestion("bn", 1, "the features are hardly correlated")
    own = judged(candidates)
    quiet = [each for each in own if each.relative_snd <= MAX_NOISE]
    if not quiet:
        return Suggestion("bn", 1, "even the smallest groups are too noisy at this batch size")
    best = max(quiet, key=lambda each: each.group_size)
    reason = "no candidate is too noisy" if best is own[-1] else "larger groups are too noisy"
    return Suggestion(best.method, best.group_size, reason)
