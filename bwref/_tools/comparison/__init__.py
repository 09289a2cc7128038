"""Whether whitening helps a model: the grid of learning rates, the verdict and the result.

A framework supplies a function that trains one `Trial` to `search`, and passes what that finds on
to `conclude`.
"""

# ruff: noqa: F401

from bwref._tools.comparison.grid import checked_candidates, checked_factors, search
from bwref._tools.comparison.result import Comparison, conclude
from bwref._tools.comparison.runs import BASELINE, Best, Epoch, Run, Trial
