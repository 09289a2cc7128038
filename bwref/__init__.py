"""Batch whitening on the array API: transforms, backward passes, estimators and their noise.

Functions take NumPy, JAX, PyTorch or other array API arrays, and return arrays of the same
library, dtype and device. Importing this package loads no framework.
"""

from bwref._diversity import Diversity, diversity
from bwref._estimator import RunningEstimator
from bwref._fitted import WhiteningTransform, fit_whitening
from bwref._moments import Moments
from bwref._recovery import color, scale_shift
from bwref._running import RunningState
from bwref._snd import Disturbance, snd, snd_details
from bwref._spectrum import condition_number, spectrum
from bwref._variance_shift import (
    Variances,
    covariance_shift,
    dropout_correlation,
    dropout_covariance,
    dropout_variances,
    uout_shift,
    variance_shift,
)
from bwref._whiten import moments, whiten, whiten_vjp, whitening_matrix

__all__ = [
    "Disturbance",
    "Diversity",
    "Moments",
    "RunningEstimator",
    "RunningState",
    "Variances",
    "WhiteningTransform",
    "color",
    "condition_number",
    "covariance_shift",
    "diversity",
    "dropout_correlation",
    "dropout_covariance",
    "dropout_variances",
    "fit_whitening",
    "moments",
    "scale_shift",
    "snd",
    "snd_details",
    "spectrum",
    "uout_shift",
    "variance_shift",
    "whiten",
    "whiten_vjp",
    "whitening_matrix",
]
