"""The kernels of a training step, which are listed and not run.

`python -m tests.ref.triton.steps [ITERATIONS]` compiles them for two GPUs without needing one.
"""

import math
import os
import sys
from unittest import mock

import torch

from bwref.torch import BatchWhitening

# These only look at memory or reserve it.
_FREE = [
    "promote_types",
    "movedim",
    "permute",
    "detach",
    "new_empty",
    "to",
    "contiguous",
    "view",
    "_unsafe_view",
    "reshape",
    "broadcast_to",
]


def listed(shape, size=64, dtype=torch.float32, *, channels_last=True, masked=False, **settings):
    """Triton's launches, and the elements that each of PyTorch's own operations reads."""
    from bwref._passes.triton import on_torch

    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, dy = (torch.empty(shape, dtype=dtype, memory_format=layout) for _ in range(2))
    module = BatchWhitening(shape[1], group_size=size, **settings)
    mask = torch.ones(shape[0], dtype=bool) if masked else None
    with (
        mock.patch.dict(os.environ, BWREF_KERNELS="triton"),
        mock.patch.object(on_torch, "obstacle", return_value=None),
        mock.patch.object(on_torch, "launch") as launch,
        torch.profiler.profile(record_shapes=True) as profile,
    ):
        torch.autograd.grad(module(x.requires_grad_(), mask), [x, *module.parameters()], dy)
    leaves = [x for x in profile.events() if x.name.startswith("aten::") and _computes(x)]
    others = [sum(map(math.prod, filter(None, each.input_shapes))) for each in leaves]
    return [call.args[0] for call in launch.call_args_list], others


def _computes(event):
    """Whether it is an outermost operation that is not free, or a free one that has to copy."""

    def copies(event):
        return event.name == "aten::copy_" or any(map(copies, event.cpu_children))

    outermost = not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
    return outermost and (event.name.removeprefix("aten::") not in _FREE or copies(event))


def compiled(launch, capability):
    """As Triton would specialize it: on None, on 1, and on multiples of 16."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    signature, constants, attributes = {}, {}, {}
    for i, (parameter, value) in enumerate(
        zip(launch.kernel.params, launch.arguments, strict=True)
    ):
        if parameter.is_constexpr or value is None or (isinstance(value, int) and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0):
            attributes[i,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, attributes)
    return triton.compile(source, GPUTarget("cuda", capability, 32), launch.options)


def main(iterations):
    """Print each kernel's shared memory, which must fit what every GPU of its kind gives."""
    shape = (32, 128, 8, 8)
    odd = {"channels_last": False, "masked": True, "estimate": "whitening"}
    narrow = listed(shape, dtype=torch.bfloat16, iterations=iterations)[0]
    others = narrow + listed((32, 25, 7, 7), 10, iterations=iterations, **odd)[0]
    # Ampere has the least to give, so it always gets the default step as it is.
    for capability, shared, launches in (
        (80, 99 * 1024, listed(shape)[0] + others),
        (90, 227 * 1024, listed(shape, iterations=iterations)[0] + others),
    ):
        for launch in launches:
            kernel = compiled(launch, capability)
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= shared
            print(f"sm_{capability} {kernel.name}: {kernel.metadata.shared} bytes of shared memory")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
