"""Running a module at inference, with hooks, and leaving no trace of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from bwref._arrays import torch_private


@contextmanager
def at_inference(module: nn.Module) -> Iterator[None]:
    """A scope without dropout, gradients or compilation. It restores flags, buffers and seeds."""
    modes = {each: each.training for each in module.modules()}
    tables = {each: dict(torch_private.buffers(each)) for each in modes}
    buffers = [(x, x.clone()) for x in module.buffers()]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.no_grad(), torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
        try:
            module.eval()
            yield
        finally:
            for each, mode in modes.items():
                each.training = mode
                torch_private.buffers(each).update(
                    tables[each]
                )  # A call may have assigned new ones.
            for buffer, value in buffers:
                if buffer.shape != value.shape:  # A quantization observer sizes its own.
                    buffer.data = value
                # Writing what is there already would spoil a backward pass that is pending.
                elif buffer.layout != torch.strided or not torch.equal(buffer, value):
                    buffer.copy_(value)


@contextmanager
def watching(
    modules: Iterable[nn.Module],
    *,
    before: Callable[..., None] | None = None,
    after: Callable[[Any, Any], Any] | None = None,
) -> Iterator[None]:
    """Call ``before(module, *its arguments)`` and ``after(module, output)`` around each call.

    What ``after`` returns, unless it is None, replaces the output.
    """

    with ExitStack() as handles:
        for module in modules:
            if before:
                hook = module.register_forward_pre_hook(
                    lambda m, args, kwargs: before(m, *args, **kwargs), with_kwargs=True
                )
                handles.enter_context(hook)
            if after:
                handles.enter_context(module.register_forward_hook(lambda m, _, y: after(m, y)))
        yield
