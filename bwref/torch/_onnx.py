"""A BatchWhitening's G as a constant for ``torch.onnx.export``, since ONNX decomposes no matrix.

By the time that the exporter calls ``forward``, it has swapped the buffers for ones without values,
and it offers no hook before that. But it does list the modules first. So `prepare` is called from
``named_modules``, and keeps G until ``forward`` asks for it.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# Outside the modules, so that no copy or pickle holds them.
_CONSTANTS: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


def prepare(module: nn.Module, derive: Callable[[], Tensor]) -> None:
    """During an export, keep the G that ``derive`` gives while the buffers still have values."""
    if torch.onnx.is_in_onnx_export() and type(module.running_mean) is Tensor:
        # Tracers are local to their thread, so in another the operations really run.
        with ThreadPoolExecutor(1) as executor:
            _CONSTANTS[module] = executor.submit(derive).result()


def constant(module: nn.Module) -> Tensor | None:
    """The prepared G during an export, and otherwise None."""
    return _CONSTANTS.get(module) if torch.onnx.is_in_onnx_export() else None
