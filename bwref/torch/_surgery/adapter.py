"""A PyTorch module as the shared tools see it: finding its norms, and running it under watch."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bwref._arrays import torch_private
from bwref._tools import adapter, checking
from bwref._tools.adapter import COLOR_CHANNELS, Observe, Operation
from bwref._tools.checking import AfterCall, Snapshot
from bwref.torch._fitted import PatchWhitening, Whitening
from bwref.torch._surgery import graph, norms, tree
from bwref.torch._surgery.data import Arguments


class TorchAdapter:
    """The `bwref._tools.adapter.Adapter` of PyTorch."""

    layer_class: type = nn.Module
    batch_norm, selector = "batch norm", "names"

    def __init__(self, module: nn.Module) -> None:
        tree.require_module(module)
        self._module, self.label = module, f"The {type(module).__name__}"

    def batch_norms(self) -> dict[str, Any]:
        return {path: x for path, x in self._module.named_modules() if norms.is_standard(x)}

    def named(self, name: str) -> list[Any]:
        return [x for path, x in self._module.named_modules(remove_duplicate=False) if path == name]

    def is_frozen(self, path: str) -> bool:
        module = self._module
        norm = module.get_submodule(path)
        # A norm without parameters is judged by the nearest module around it that has some.
        while not (parameters := list(module.get_submodule(path).parameters())) and path:
            path = path.rpartition(".")[0]
        learns = not parameters or any(x.requires_grad for x in parameters)
        return not learns or norm.momentum == 0 or norms.keeps_statistics(norm, module)

    def obstacle(self, norm: Any) -> str | None:
        if any(map(nn.parameter.is_lazy, (norm.weight, norm.running_mean))):
            return "has no size yet: call the module once"
        fused = tree.find(self._module, torch_private.FusedModule).values()
        if any(norm in each.children() for each in fused):
            return "is fused with another layer, which needs a plain batch norm: convert first"
        extra = "a `forward` of its own" if norms.has_own_forward(norm) else tree.extras(norm)
        return extra and f"has {extra}, which BatchWhitening would not repeat"

    def operations(self) -> list[Operation]:
        return graph.operations(self._module)

    def learns_from_pixels(self) -> bool:
        convolutions = tree.find(self._module, nn.Conv2d).values()
        has_stem = tree.find(self._module, PatchWhitening)
        return not has_stem and any(x.in_channels <= COLOR_CHANNELS for x in convolutions)

    def view(self, norm: Any) -> norms.TorchNorm:
        return norms.TorchNorm(norm)

    @contextmanager
    def watching(self, norms: Mapping[str, Any], observe: Observe) -> Iterator[None]:
        paths = {norm: path for path, norm in norms.items()}

        def before(norm: nn.Module, input: Tensor, mask: Tensor | None = None) -> None:
            observe(paths[norm], input, mask)

        with at_inference(self._module), hooked(paths, before=before):
            yield

    def watching_fitted(self, observe: adapter.ObserveFitted) -> AbstractContextManager[None]:
        paths = {
            x: path for path, x in tree.find(self._module, (Whitening, PatchWhitening)).items()
        }

        def after(module: Any, _: Any, output: Tensor) -> None:
            observe(paths[module], *module._white_rows(norms.to_numpy(output.float())))

        return hooked(paths, after=after)

    def examples(self, batch: Arguments) -> int:
        return batch.size

    def run(self, batch: Arguments) -> None:
        batch.pass_to(self._module)


class TorchReference(checking.Reference):
    """What a module, and these norms of it, give on ``batch``."""

    def __init__(self, module: nn.Module, norms: Mapping[str, Any], batch: Arguments) -> None:
        self._batch = batch
        super().__init__(module, {norm: path for path, norm in norms.items()})

    def run(self, model: Any, layers: Collection[Any], after_call: AfterCall) -> None:
        def after(layer: nn.Module, inputs: list[Tensor], output: Tensor) -> Tensor | None:
            wanted = after_call(layer, _snapshot(inputs[0]), [_snapshot(output)])
            if wanted is None:
                return None
            return torch.empty_like(output).copy_(torch.from_numpy(wanted[0]))

        with at_inference(model), hooked(layers, after=after):
            output = self._batch.pass_to(model, "The module" if model is self.model else "The copy")
        if model not in layers:
            after_call(model, None, list(map(_snapshot, _tensors(output))))


def _snapshot(x: Tensor) -> Snapshot:
    rounding = checking.rounding(x.dtype)
    if rounding and x.is_cuda:  # Its convolutions use TF32 by default.
        rounding = max(rounding, checking.TF32_ROUNDING)
    values = norms.to_numpy(x.dequantize() if x.is_quantized else x.to_dense())
    return Snapshot(values.copy(), rounding)


def _tensors(nest: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, torch_private.tree_leaves(nest)))


@contextmanager
def at_inference(module: nn.Module) -> Iterator[None]:
    """A scope without dropout, gradients or compilation. It restores flags, buffers and seeds."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        left_unchanged(module),
        torch.no_grad(),
        torch.random.fork_rng(gpus),
        torch.compiler.set_stance("force_eager"),
    ):
        module.eval()
        yield


@contextmanager
def left_unchanged(module: nn.Module) -> Iterator[None]:
    """A scope after which the module has its present ``training`` flags and buffers again."""
    modes = {each: each.training for each in module.modules()}
    # A call may assign new buffers, or write into those that there are.
    tables = {each: dict(torch_private.buffers(each)) for each in modes}
    contents = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode
            torch_private.buffers(each).update(tables[each])
        with torch.no_grad():
            for buffer, value in contents:
                if buffer.shape != value.shape:  # A quantization observer sizes its own.
                    buffer.data = value
                # Writing what is there already would spoil a backward pass that is pending.
                elif buffer.layout != torch.strided or not torch.equal(buffer, value):
                    buffer.copy_(value)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A scope that seeds the global generators, and then restores them. Loaders use all three."""
    with torch.random.fork_rng(range(torch.cuda.device_count())), adapter.seeded(seed):
        torch.manual_seed(seed)
        yield


@contextmanager
def hooked(
    modules: Iterable[nn.Module],
    *,
    before: Callable[..., None] | None = None,
    after: Callable[[Any, list[Tensor], Any], Any] | None = None,
) -> Iterator[None]:
    """Call ``before(module, *its arguments)`` and ``after(module, input tensors, output)``.

    What ``after`` returns, unless it is None, replaces the output.
    """
    with ExitStack() as handles:
        for module in modules:
            if before:
                handle = module.register_forward_pre_hook(
                    lambda m, args, kwargs: before(m, *args, **kwargs), with_kwargs=True
                )
                handles.enter_context(handle)
            if after:
                handle = module.register_forward_hook(
                    lambda m, args, kwargs, y: after(m, _tensors((args, kwargs)), y),
                    with_kwargs=True,
                )
                handles.enter_context(handle)
        yield
