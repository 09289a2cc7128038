"""Batch whitening as a ``torch.nn.Module``, and for existing modules. It needs no Keras."""

try:
    import torch as _torch  # noqa: F401
except ImportError as error:
    raise ImportError(
        "bwref.torch needs PyTorch: in a clone, run `pip install '.[torch-module]'`"
    ) from error

from bwref._naming import publish_functions as _publish_functions
from bwref.torch._family import GroupWhitening, InstanceWhitening, SwitchableWhitening
from bwref.torch._fitted import PatchWhitening, Whitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery.compare import compare
from bwref.torch._surgery.convert import convert
from bwref.torch._surgery.diagnose import diagnose
from bwref.torch._surgery.freeze import freeze
from bwref.torch._surgery.recalibrate import recalibrate

__all__ = [
    "BatchWhitening",
    "GroupWhitening",
    "InstanceWhitening",
    "PatchWhitening",
    "SwitchableWhitening",
    "Whitening",
    "compare",
    "convert",
    "diagnose",
    "freeze",
    "recalibrate",
]

_publish_functions(globals())
