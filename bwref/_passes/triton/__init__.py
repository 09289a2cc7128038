"""The passes and the small matrices in Triton, for PyTorch on a GPU. No hardware has run them."""

import math
from importlib.util import find_spec
from typing import Any

import array_api_compat

from bwref._arrays.namespaces import Namespace
from bwref._passes.fused import Runner
from bwref._passes.protocol import Unavailable

MAX_BLOCK = 64
"""A wider matrix and its tiles do not fit in one program's registers."""

_ALIGNMENT = 16
"""Only for lengths that this divides does Triton join neighbouring threads' loads and stores."""


def runner(
    xp: Namespace, x: Any, axis: int, dtype: Any, width: int, *, narrow: bool
) -> Runner | str:
    """The Triton kernels for arrays like ``x``, or the reason why they cannot run.

    ``narrow`` allows products as coarse as a half-precision ``dtype``.
    """
    if not array_api_compat.is_torch_array(x):
        return "the Triton kernels take PyTorch's tensors"
    if not find_spec("triton"):
        return Unavailable("Triton is missing: in a clone, run `pip install '.[triton]'`")
    from bwref._passes.triton import on_torch

    if dtype not in (xp.float32, *xp.half_types):
        return "the Triton kernels take float32, float16 and bfloat16"
    if not 1 < width <= MAX_BLOCK:
        return f"the Triton kernels take matrices from 2 to {MAX_BLOCK} wide"
    plane = math.prod(x.shape[axis % x.ndim + 1 :])
    if x.is_cuda and plane > 1 and plane % _ALIGNMENT:
        return f"the Triton kernels take channels first in multiples of {_ALIGNMENT} positions"
    coarse = xp.tf32 or (narrow and dtype in xp.half_types)
    return on_torch.obstacle(x) or on_torch.Runner(tf32=coarse)
