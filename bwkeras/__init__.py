"""Batch whitening as Keras 3 layers, on TensorFlow, JAX and PyTorch.

Importing this package registers its layers, so that ``keras.models.load_model`` finds them.
Keras itself is imported only on first use, so that ``bwkeras --help`` need not wait for it.
"""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING

import wrapt as _wrapt

from bwkeras import _startup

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
    from bwkeras._comparison import Comparison
    from bwkeras._comparison.compare import compare
    from bwkeras._diagnosis import Report, diagnose
    from bwkeras._surgery.convert import convert
    from bwkeras._surgery.freeze import freeze
    from bwkeras._surgery.recalibrate import recalibrate
else:
    _HOMES = {
        "Comparison": "_comparison",
        "Report": "_diagnosis",
        "compare": "_comparison.compare",
        "convert": "_surgery.convert",
        "diagnose": "_diagnosis",
        "freeze": "_surgery.freeze",
        "recalibrate": "_surgery.recalibrate",
        # The classes inside those two results, which their pickles look up here.
        "Best": "_comparison",
        "Run": "_comparison",
        "Candidate": "_diagnosis",
        "Suggestion": "_diagnosis",
        "LayerReport": "_diagnosis",
    }
    for _name, _home in _HOMES.items():
        _startup.publish(f"{__name__}.{_home}", __name__, [_name])
    for _home in ("bwkeras.layers", "bwkeras.models"):
        _startup.publish(_home, _home)

    def __getattr__(name: str) -> object:
        """Import each name on first use, and Keras with it."""
        if name not in (*__all__, *_HOMES):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _startup.import_keras()
        module = _importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# Register the layers now if Keras is there, and otherwise as soon as it is. `models` waits for
# `layers` and not for Keras, since it may be the import of `layers` that brings Keras in.
if "keras" in _sys.modules:
    _startup.import_keras()
_wrapt.register_post_import_hook(lambda _: _importlib.import_module("bwkeras.layers"), "keras")
_wrapt.register_post_import_hook(
    lambda _: _importlib.import_module("bwkeras.models"), "bwkeras.layers"
)
