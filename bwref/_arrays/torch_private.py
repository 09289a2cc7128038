"""Every private name of PyTorch that is used, so that a new version leaves one file to check."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_transforming() -> bool:
    """Whether a compiler, ``torch.func`` or a dispatch mode intercepts the operations."""
    return bool(
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
    )


def hold_their_values(tensors: Iterable[Tensor], device: torch.device) -> bool:
    """Whether these are ordinary tensors on ``device``, whose memory a kernel could read."""
    for x in tensors:
        if type(x) not in (Tensor, nn.Parameter) or x.device != device:
            return False
        if not torch._C._has_storage(x) or x.is_neg() or x._is_zerotensor():
            return False
    return True


def is_view(x: Tensor) -> bool:
    return bool(x._is_view())
