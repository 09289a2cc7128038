"""What a model's norm layers see on real data, and which whitening would suit each."""

from bwkeras._diagnosis.report import Report
from bwkeras._diagnosis.sampling import diagnose

__all__ = ["Report", "diagnose"]
