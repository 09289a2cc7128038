"""Batch whitening on the array API: transforms, backward passes, estimators and their noise.

Functions take NumPy, TensorFlow, JAX, PyTorch or array API arrays, and return arrays of the same
library, dtype and device. Importing this package loads no framework.
"""

import sys as _sys

from bwref import losses, reference
from bwref._analysis.diversity import Diversity, diversity
from bwref._analysis.snd import Disturbance, snd, snd_details
from bwref._analysis.spectrum import condition_number, spectrum
from bwref._analysis.variance_shift import (
    Variances,
    covariance_shift,
    dropout_correlation,
    dropout_covariance,
    dropout_variances,
    uout_shift,
    variance_shift,
)
from bwref._batch import settings as _settings
from bwref._batch.estimator import RunningEstimator
from bwref._batch.functions import Kernels, kernels, moments, whiten, whiten_vjp, whitening_matrix
from bwref._batch.recovery import color, scale_shift
from bwref._batch.running import RunningState, SteeredState
from bwref._fitted.transform import WhiteningTransform, fit_whitening
from bwref._matrices.moments import Moments
from bwref._matrices.registration import register_method
from bwref._naming import publish_functions as _publish_functions
from bwref._tools.comparison import Comparison
from bwref._tools.diagnosis import Report
from bwref._variants.group import group_whiten
from bwref._variants.instance import instance_whiten
from bwref._variants.transfer import transfer
from bwref._version import __version__ as __version__

__all__ = [
    "Comparison",
    "Disturbance",
    "Diversity",
    "Kernels",
    "Moments",
    "Report",
    "RunningEstimator",
    "RunningState",
    "SteeredState",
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
    "group_whiten",
    "instance_whiten",
    "kernels",
    "losses",
    "moments",
    "reference",
    "register_method",
    "scale_shift",
    "snd",
    "snd_details",
    "spectrum",
    "transfer",
    "uout_shift",
    "variance_shift",
    "whiten",
    "whiten_vjp",
    "whitening_matrix",
]

_publish_functions(globals())

# Objects in pickles of format 1 name the private modules that held their classes then.
for _name in ("diversity", "estimator", "moments", "running", "snd", "variance_shift"):
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[__name__]
_sys.modules[f"{__name__}._settings"] = _settings
