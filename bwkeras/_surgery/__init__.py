"""Bringing whitening into a trained model, and taking it out again for deployment."""

from bwkeras._surgery.converting import convert
from bwkeras._surgery.freezing import freeze
from bwkeras._surgery.recalibrating import recalibrate

__all__ = ["convert", "freeze", "recalibrate"]
