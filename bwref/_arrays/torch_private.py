"""Every private name of PyTorch that is used, so that a new version leaves one file to check."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.ao.nn.intrinsic import _FusedModule as FusedModule
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["BatchNorm", "Dropout", "FusedModule", "tree_leaves", "tree_map"]

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that ``Module.compile`` sets. Copies leave it out."""

LIBRARY_PATH = torch._C.__file__
"""PyTorch's own compiled library, which brings its thread pool."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SHARDED = "_fsdp_wrapped_module"
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", _SHARDED)


class Module(nn.Module):
    """A module that keeps its buffers from half precision, and sees a state before loading it."""

    _version = 3  # Goes into each state's metadata. Version 0.1 had 1, and a batch norm has 2.

    def _before_loading(self, state: dict[str, Any], prefix: str, version: int | None) -> None:
        """May change ``state``, or refuse it with a ValueError."""
        raise NotImplementedError

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        try:
            self._before_loading(state, prefix, metadata.get("version"))
        except ValueError as error:
            *_, errors = others  # They are raised together, even with `strict=False`.
            errors.append(f"{prefix[:-1] or type(self).__name__}: {error}")
        else:
            super()._load_from_state_dict(state, prefix, metadata, *others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_digits(x: Tensor) -> Tensor:
            new = fn(x)
            narrowed = is_narrow(new) and any(x is each for each in buffers(self).values())
            return x.to(new.device, torch.float32) if narrowed else new

        return super()._apply(keeping_digits, recurse)


def not_a_view(x: Tensor) -> Tensor:
    """The same memory as a tensor in its own right. Nothing else may go on to read ``x``.

    A view that is changed in place, as by ``ReLU(inplace=True)``, makes autograd copy its gradient
    several times and into another layout, which can cost more than the whitening did.
    """
    if _is_eager() and type(x) is Tensor and x.requires_grad and is_view(x):
        return torch.ops.aten._unsafe_view.default(x, x.shape)
    return x


def is_narrow(x: Tensor) -> bool:
    return bool(x.is_floating_point() and x.element_size() < 4)


def buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, whose values may be None."""
    return module._buffers  # type: ignore[no-any-return]


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike ``named_children``, this lists a shared child under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def has_hooks(module: nn.Module, *, backward: bool = True) -> bool:
    return any(getattr(module, hooks) for hooks in _HOOKS[: 4 if backward else 2])


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module to which one of PyTorch's wrappers passes its arguments."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    return next((child for name, child in children(module).items() if name in _WRAPPED), None)


def cannot_be_copied(module: nn.Module) -> bool:
    """Whether this wrapper holds compiled code, or only one process's share of the work."""
    parallel = isinstance(module, nn.parallel.DistributedDataParallel)
    return parallel or any(name in children(module) for name in ("_orig_mod", _SHARDED))


def traceable_sum(x: Tensor, group_name: str) -> Tensor:
    """The sum over a process group, in a form that ``torch.compile`` can record."""
    from torch.distributed._functional_collectives import all_reduce, wait_tensor

    return wait_tensor(all_reduce(x, "sum", group_name))


def is_from_pretrained(x: Tensor | None) -> bool:
    """Whether Hugging Face's ``from_pretrained`` has read this tensor from a checkpoint."""
    return getattr(x, "_is_hf_initialized", False)


def cpu_rounds_products() -> bool:
    """Whether oneDNN may round the factors of a float32 product. Few processors have TF32."""
    precision = torch.backends.mkldnn.matmul.fp32_precision
    return precision == "bf16" or bool(precision == "tf32" and torch.cpu._is_amx_fp16_supported())


def convolves_exactly(x: Tensor) -> bool:
    """Whether a convolution of ``x`` would run now, on a CPU, and with no factor rounded."""
    onednn = torch.backends.mkldnn
    is_full = onednn.is_available() and onednn.conv.fp32_precision in ("none", "ieee")
    return bool(x.is_cpu and is_full and _is_eager() and not torch.is_autocast_enabled("cpu"))


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_compiled_for_cpu(tensors: Iterable[Tensor]) -> bool:
    """Whether ``torch.compile``, and nothing else, records these tensors, and for a CPU."""
    return not torch._C._are_functorch_transforms_active() and all(
        type(x) in (FakeTensor, FunctionalTensor) and x.is_cpu for x in tensors
    )


def is_transforming() -> bool:
    """Whether a compiler, ``torch.func`` or a dispatch mode intercepts the operations."""
    return bool(
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
    )


def _is_eager() -> bool:
    return not (is_transforming() or torch.jit.is_tracing())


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
