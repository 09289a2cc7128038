"""Batch whitening as Keras 3 layers, on TensorFlow, JAX and PyTorch.

Importing this package registers its layers, so that ``keras.models.load_model`` finds them.
Keras itself is imported only on first use, so that ``bwkeras --help`` need not wait for it.
"""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING

import wrapt as _wrapt

from bwkeras import _startup
from bwref import Comparison, Report

# The pickles of version 0.2 look here for the classes inside those two.
from bwref.internal import Best, Candidate, LayerReport, Run, Suggestion  # noqa: F401

__all__ = [
    "Comparison",
    "Report",
    "callbacks",
    "compare",
    "convert",
    "diagnose",
    "freeze",
    "layers",
    "models",
    "recalibrate",
    "scores",
]

if TYPE_CHECKING:
    from bwkeras import callbacks, layers, models, scores
    from bwkeras._comparison.compare import compare
    from bwkeras._diagnosis import diagnose
    from bwkeras._surgery.convert import convert
    from bwkeras._surgery.freeze import freeze
    from bwkeras._surgery.recalibrate import recalibrate
else:
    _HOMES = {
        "compare": "_comparison.compare",
        "convert": "_surgery.convert",
        "diagnose": "_diagnosis",
        "freeze": "_surgery.freeze",
        "recalibrate": "_surgery.recalibrate",
    }

    def __getattr__(name: str) -> object:
        """Import each name on first use, and Keras with it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _startup.import_keras()
        module = _importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        if name not in _HOMES:
            return module
        getattr(module, name).__module__ = __name__  # for its pickle, since its file may move
        return getattr(module, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# Those of version 0.1 look in these modules.
for _name in ("result", "runs"):
    _sys.modules[f"{__name__}._comparison.{_name}"] = _sys.modules[__name__]
for _name in ("report", "findings", "advice"):
    _sys.modules[f"{__name__}._diagnosis.{_name}"] = _sys.modules[__name__]

# Register the layers now if Keras is there, and otherwise as soon as it is. `models` waits for
# `layers` and not for Keras, since it may be the import of `layers` that brings Keras in.
if "keras" in _sys.modules:
    _startup.import_keras()
_wrapt.register_post_import_hook(lambda _: _importlib.import_module("bwkeras.layers"), "keras")
_wrapt.register_post_import_hook(
    lambda _: _importlib.import_module("bwkeras.models"), "bwkeras.layers"
)
