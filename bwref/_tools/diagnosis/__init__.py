"""What a model's norm layers see on real data, and which whitening would suit each."""

# ruff: noqa: F401

from bwref._tools.diagnosis.advice import Candidate, Suggestion
from bwref._tools.diagnosis.applying import KEPT_EXAMPLES, changes, follow
from bwref._tools.diagnosis.findings import LayerReport
from bwref._tools.diagnosis.fitted import FittedReport
from bwref._tools.diagnosis.pictures import Scatter, Spectrum
from bwref._tools.diagnosis.report import Report
from bwref._tools.diagnosis.sampling import diagnose, examples_wanted, require_finite
