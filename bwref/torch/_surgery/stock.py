"""The affine map of a BatchWhitening, written with PyTorch's own modules."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from bwref._tools.affine import Affine
from bwref._tools.views import Values
from bwref.torch._fitted import PatchWhitening, Whitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery.data import Arguments
from bwref.torch._surgery.norms import to_numpy

_CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}
_TRANSPOSED = {3: nn.ConvTranspose1d, 4: nn.ConvTranspose2d, 5: nn.ConvTranspose3d}
RANKS = {kind: rank for kinds in (_CONVOLUTIONS, _TRANSPOSED) for rank, kind in kinds.items()}
"""The rank of each convolution's output."""

MERGEABLE = (nn.Linear, *RANKS)
"""Only these very classes count: a subclass may compute anything."""

_MAX_DENSE = 256
"""Up to this width, a dense matrix is small, and faster than a grouped convolution."""


def can_merge(layer: Any, affine: Affine, axis: int, rank: int | None) -> bool:
    """Whether ``layer``, and then ``affine`` along ``axis`` of ``rank``, is again such a layer."""
    if type(layer) is nn.Linear:
        return _is_last(axis, rank) and layer.out_features == affine.features
    if type(layer) not in RANKS or layer.out_channels != affine.features:
        return False
    own_rank = RANKS[type(layer)]
    return rank in (None, own_rank) and axis % own_rank == 1 and affine.folds_into(layer.groups)


def merged(layer: Any, affine: Affine) -> nn.Module:
    """The layer that `can_merge` promises."""
    kernel = to_numpy(layer.weight)
    if type(layer) in _TRANSPOSED.values():
        # (groups · inputs, outputs of a group, ...) -> (inputs, all outputs, ...), and back
        joined = np.concatenate(np.split(kernel, layer.groups), axis=1)
        kernel = np.concatenate(np.split(affine.fold(joined, 1), layer.groups, axis=1))
    else:
        kernel = affine.fold(kernel, 0)
    bias = affine.at(0 if layer.bias is None else to_numpy(layer.bias))
    new, weight = copy.deepcopy(layer), layer.weight
    # `empty_like` keeps the memory format.
    kernel_tensor = torch.empty_like(weight).copy_(_tensor(kernel, weight))
    new.weight = nn.Parameter(kernel_tensor, weight.requires_grad)
    learns = (weight if layer.bias is None else layer.bias).requires_grad
    new.bias = nn.Parameter(_tensor(bias, weight), learns)
    return new


def pointwise(affine: Affine, axis: int, rank: int | None, like: Tensor) -> nn.Module:
    """Modules that compute the map by themselves, for inputs of ``rank`` or else of any."""
    features = affine.features
    # A ragged last group cannot be a convolution's, so widen the groups until they divide.
    widths = range(affine.block, features, affine.block)
    groups = features // next((x for x in widths if features % x == 0), features)

    def filled(kind: Any, *sizes: int, **settings: int) -> nn.Module:
        # Built without values, so that no random numbers are drawn.
        layer = kind(features, features, *sizes, **settings, device="meta")
        shape = layer.weight.shape
        layer.weight = nn.Parameter(_tensor(affine.blocks(shape[1]).T.reshape(shape), like))
        layer.bias = nn.Parameter(_tensor(affine.at(0), like))
        return layer

    if rank and rank in _CONVOLUTIONS and axis % rank == 1:
        return filled(_CONVOLUTIONS[rank], 1, groups=groups)
    if rank == 2 and axis % 2 == 1 and groups > 1 and features > _MAX_DENSE:
        grouped = filled(nn.Conv1d, 1, groups=groups)
        return nn.Sequential(nn.Unflatten(1, (features, 1)), grouped, nn.Flatten())
    if _is_last(axis, rank):
        return filled(nn.Linear)
    graph = fx.Graph()
    last = graph.call_method("movedim", (graph.placeholder("input"), axis, -1))
    back = graph.call_method("movedim", (graph.call_module("linear", (last,)), -1, axis))
    graph.output(graph.call_method("contiguous", (back,)))
    return fx.GraphModule({"linear": filled(nn.Linear)}, graph)


def made_up_input(
    layer: Any, rank: int | None = None, *, side: int = 1, like: Tensor | None = None
) -> Arguments:
    """Two random examples for our modules or `MERGEABLE` ones, with maps at least ``side`` long."""
    if isinstance(layer, BatchWhitening):
        shape = [2] * (rank or max(layer.axis + 2, -layer.axis, 2))
        shape[layer.axis] = layer.num_features
    elif isinstance(layer, Whitening):
        features, trailing = layer._layouts[0]
        shape = [2, *features, *[side] * trailing]
    elif isinstance(layer, PatchWhitening):
        shape = [2, layer.in_channels, side, side]
    elif isinstance(layer, nn.Linear):
        shape = [2] * ((rank or 2) - 1) + [layer.in_features]
    else:
        padding = (0,) * 3 if isinstance(layer.padding, str) else layer.padding
        sizes = zip(layer.kernel_size, layer.dilation, padding, strict=False)
        sides = [max(side, size * step + 2 * pad + 1) for size, step, pad in sizes]
        shape = [2, layer.in_channels, *sides]
    values = np.random.default_rng(0).normal(size=shape)
    return Arguments((_tensor(values, layer.weight if like is None else like),), {})


def _is_last(axis: int, rank: int | None) -> bool:
    return axis == -1 or (rank is not None and axis % rank == rank - 1)


def _tensor(values: Values, like: Tensor) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=like.dtype, device=like.device)
