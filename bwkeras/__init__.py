"""Batch whitening as Keras 3 layers, on TensorFlow, JAX and PyTorch.

Importing this package registers its layers, so that ``keras.models.load_model`` finds them.
"""

from bwkeras import _startup

_startup.import_keras()

from bwkeras import callbacks, layers, models, scores  # noqa: E402
from bwkeras._diagnosis import Report, diagnose  # noqa: E402
from bwkeras._surgery import convert, freeze, recalibrate  # noqa: E402

__all__ = [
    "Report",
    "callbacks",
    "convert",
    "diagnose",
    "freeze",
    "layers",
    "models",
    "recalibrate",
    "scores",
]
