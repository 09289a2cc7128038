"""The loss as one node of a ``torch.compile`` graph. This module is imported only while compiling.

Dynamo cannot read the loss's Python. The stage after it records operations, and follows it.
"""

from typing import Any

import torch

from bwref.losses import _whitening_mse


@torch.compiler.allow_in_graph
def whitening_mse(views: Any, slice_size: Any, epsilon: Any, permutation: Any) -> Any:
    # A compiler makes a symbol of a number that has changed between calls.
    slice_size = int(slice_size) if isinstance(slice_size, torch.SymInt) else slice_size
    return _whitening_mse(views, slice_size, float(epsilon), permutation, compiled=True)
