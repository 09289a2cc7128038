"""Batch whitening on the array API: the transforms, their backward passes and estimators.

Functions take NumPy, JAX, PyTorch or other array API arrays, and return arrays of the same
library, dtype and device. Importing this package loads no framework.
"""

from bwref._estimator import RunningEstimator
from bwref._moments import Moments
from bwref._recovery import color, scale_shift
from bwref._running import RunningState
from bwref._whiten import moments, whiten, whiten_vjp, whitening_matrix

__all__ = [
    "Moments",
    "RunningEstimator",
    "RunningState",
    "color",
    "moments",
    "scale_shift",
    "whiten",
    "whiten_vjp",
    "whitening_matrix",
]
