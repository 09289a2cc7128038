"""Whether whitening helps a model: the grid of learning rates, the verdict and the result.

A framework supplies a function that trains one `Trial` to `search`, and passes what that finds on
to `conclude`.
"""

# ruff: noqa: F401

from bwref._tools.comparison.candidates import (
    DEFAULT_CANDIDATES,
    Build,
    Candidates,
    built,
    checked_candidates,
    is_build,
    notes_on_starts,
    nothing_to_compare,
    require_distinct,
    trained_norms,
)
from bwref._tools.comparison.grid import checked_factors, search
from bwref._tools.comparison.result import Comparison, conclude, note_on_statistics
from bwref._tools.comparison.runs import BASELINE, SAMPLE_SIZE, Best, Epoch, Run, Trial
from bwref._tools.comparison.verdict import PARTS, guessed_error, jackknife_of_mean
