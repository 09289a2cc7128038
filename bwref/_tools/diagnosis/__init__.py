"""What a model's norm layers see on real data, and which whitening would suit each."""

from bwref._tools.diagnosis.advice import Candidate, Suggestion
from bwref._tools.diagnosis.applying import changes, follow
from bwref._tools.diagnosis.findings import LayerReport
from bwref._tools.diagnosis.report import Report
from bwref._tools.diagnosis.sampling import diagnose, examples_wanted, require_finite

__all__ = [
    "Candidate",
    "LayerReport",
    "Report",
    "Suggestion",
    "changes",
    "diagnose",
    "examples_wanted",
    "follow",
    "require_finite",
]
