"""The loss as one node of a ``torch.compile`` graph. This module is imported only while compiling.

The first stage of ``torch.compile``, which reads Python code, cannot follow the loss. The next
stage records the operations as they run, and so can.
"""

from typing import Any

import torch

from bwref.losses._mse import loss


@torch.compiler.allow_in_graph
def whitening_mse(views: Any, slice_size: Any, epsilon: Any, permutation: Any) -> Any:
    # A compiler makes a symbol of a number that has changed between calls.
    slice_size = int(slice_size) if isinstance(slice_size, torch.SymInt) else slice_size
    return loss(views, slice_size, float(epsilon), permutation, compiled=True)
