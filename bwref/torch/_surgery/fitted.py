"""`Whitening` and `PatchWhitening`, written as graphs of PyTorch's own operations."""

from collections.abc import Callable
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from bwref._fitted import maps
from bwref._fitted.axes import Layout
from bwref._tools.affine import Convolution
from bwref.torch._fitted import PatchWhitening, Whitening
from bwref.torch._surgery import tree
from bwref.torch._surgery.norms import to_numpy

_LONG = 2**23
"""Near a mean this large, float32 cannot hold every integer."""


def _exact_product(rows: Any, matrix: Any) -> Any:
    """``rows @ matrix``. Autocast would round the factors, but leaves in-place operations alone."""
    return rows.new_zeros((rows.size(0), matrix.size(1))).addmm_(rows, matrix)


_GRAPH_NAMESPACE: Any = SimpleNamespace(
    multi_dot=lambda *factors: reduce(_exact_product, factors), matrix_transpose=torch.t
)
"""As much of a namespace as the linear maps use, for the values of a graph."""


def obstacle(module: Any) -> str | None:
    """What the module has that no stock one repeats, in words."""
    if type(module).forward is not Whitening.forward:
        return "a `forward` of its own"
    if tree.typical_tensor(module).is_meta:
        return "no values, being on the meta device"
    if isinstance(module, PatchWhitening) and module.center.isnan().any():
        return "no statistics yet. Call `adapt(data)`"
    return tree.extras(module)


def can_merge(module: Any, follower: Any) -> bool:
    """Whether these are a `PatchWhitening` and a convolution that together are one convolution."""
    if not (isinstance(module, PatchWhitening) and type(follower) is nn.Conv2d):
        return False
    if module.padding != (0, 0) and not follower.kernel_size == follower.stride == (1, 1):
        return False
    unpadded = ("valid", (0, 0), "same") if follower.kernel_size == (1, 1) else ("valid", (0, 0))
    return follower.padding in unpadded and follower.groups == 1 and not tree.extras(follower)


def convolution(module: Any, follower: Any = None) -> fx.GraphModule:
    """For a `PatchWhitening`, and the ``follower`` too if there is one."""
    whole = Convolution(to_numpy(module.kernel), to_numpy(module.bias), module.stride)
    if follower is not None:
        kernel = to_numpy(follower.weight).transpose(2, 3, 1, 0)
        bias = np.zeros(follower.out_channels) if follower.bias is None else to_numpy(follower.bias)
        whole = whole.then(Convolution(kernel, bias, follower.stride), follower.dilation)
    height, width, inputs, outputs = whole.kernel.shape
    # Built without values, so that no random numbers are drawn.
    conv = nn.Conv2d(inputs, outputs, (height, width), whole.strides, module.padding, device="meta")
    conv.weight, conv.bias = (
        nn.Parameter(module.kernel.new_tensor(np.ascontiguousarray(values)), requires_grad=False)
        for values in (whole.kernel.transpose(3, 2, 0, 1), whole.bias)
    )

    def apply(x: Any, _: list[Any]) -> Any:
        return x.tracer.create_proxy("call_module", "conv", (x,), {})

    return _centered({"center": module.center.view(-1, 1, 1)}, {"conv": conv}, apply)


def product(module: Any) -> fx.GraphModule:
    """For a `Whitening`. A low-rank map stays in that form."""
    given, result = (Layout(*layout) for layout in module._layouts)
    parts = dict(module.named_buffers(recurse=False))
    shape = (*given.shape, *[1] * given.trailing)
    offsets = {name: parts.pop(name).view(shape) for name in ("mean", "mean_remainder")}
    axis = -1 - given.trailing

    def apply(x: Any, tensors: list[Any]) -> Any:
        x = x.flatten(axis + 1 - len(given.shape), axis).movedim(axis, -1)
        y: Any = maps.from_arrays(tensors).apply(_GRAPH_NAMESPACE, x.reshape(-1, given.features))
        y = y.view(x.shape[:-1] + (result.features,))  # noqa: RUF005  (A traced shape cannot be unpacked.)
        return y.movedim(-1, axis).unflatten(axis, result.shape).contiguous()

    return _centered(offsets, {name: x.clone() for name, x in parts.items()}, apply)


def _centered(
    offsets: dict[str, Tensor], parts: dict[str, Any], apply: Callable[[Any, list[Any]], Any]
) -> fx.GraphModule:
    """A module that subtracts the offsets, and runs ``apply(x, the tensors among the parts)``.

    Subtracting first keeps a large mean out of the product. The dtypes follow the old module's.
    """
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def read(name: str) -> Any:
        return tracer.create_proxy("get_attr", name, (), {})

    held = {"scalar": next(iter(offsets.values())).new_zeros(())}
    x = input = tracer.create_proxy("placeholder", "input", (), {})
    for name, offset in offsets.items():
        held[name] = offset.to(torch.float64 if offset.abs().max() > _LONG else None, copy=True)
        x = x - read(name)
    scalar = read("scalar")
    y = apply(x.type_as(scalar), [read(name) for name in parts if torch.is_tensor(parts[name])])
    # With a scalar, a floating-point input keeps its dtype, and an integer one takes the scalar's.
    graph.output(y.type_as(input * scalar).node)
    return fx.GraphModule(held | parts, graph)
