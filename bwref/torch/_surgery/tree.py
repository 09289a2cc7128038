"""Finding modules in a module, and copying it with some of them replaced."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from bwref._arrays import torch_private


def require_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module. Received: {type(module).__name__}")


def find(module: nn.Module, kinds: Any) -> dict[str, Any]:
    """Each module of these kinds once, under its first path."""
    return {path: each for path, each in module.named_modules() if isinstance(each, kinds)}


def typical_tensor(module: nn.Module) -> torch.Tensor:
    """One with the device and the floating-point dtype that ``module`` computes in."""
    tensors = (*module.parameters(), *module.buffers())
    return next((x for x in tensors if x.is_floating_point()), torch.empty(0))


def label(path: str, module: nn.Module) -> str:
    return f"{path!r} ({type(module).__name__})" if path else f"the {type(module).__name__}"


def extras(module: nn.Module) -> str | None:
    """What this one module does beyond its class's ``forward``, in words."""
    if is_parametrized(module):
        return "a parametrization"
    if "forward" in vars(module):
        return "a `forward` of its own"
    return "hooks" if torch_private.has_hooks(module) else None


def rebuilt(
    module: nn.Module, replacements: Mapping[nn.Module, nn.Module], memo: Any = None
) -> Any:
    """A deep copy in which every reference to a replaced module leads to its replacement.

    ``memo`` is that of ``copy.deepcopy``, and afterwards maps each original's id to its copy.
    """
    memo = {} if memo is None else memo
    memo.update({id(old): new for old, new in replacements.items()})
    inside = {id(x) for x in (*module.modules(), *module.parameters())}
    for path, each in module.named_modules():
        if torch_private.cannot_be_copied(each):
            raise ValueError(
                f"{label(path, each)} cannot be copied. Pass the module that it wraps."
            )
        for name, value in _attributes(each):
            if name == "process_group":
                memo[id(value)] = value  # It cannot be copied, so both share it.
            elif isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()  # left by a call, and refused by deepcopy
            elif name != torch_private.COMPILED_CALL and inside & set(map(id, _captured(value))):
                raise ValueError(
                    f"{label(path, each)} holds a function in `{name}` that refers to the "
                    "original, and so would run that in the copy too. Make it a method."
                )
    new = copy.deepcopy(module, memo)
    # A `__deepcopy__` need not heed the memo, and a wrapper may hand out that of what it wraps.
    present = set(new.modules())
    for path, each in module.named_modules():
        if each in replacements and replacements[each] not in present:
            raise ValueError(f"{label(path, each)} cannot be replaced: a `__deepcopy__` keeps it.")
    return new


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those of a module, and what its lists and dictionaries hold."""
    for name, value in vars(module).items():
        members = value.values() if isinstance(value, dict) else value
        nested = isinstance(value, dict | list | tuple)
        yield from ((name, each) for each in (members if nested else [value]))


def _captured(value: Any, depth: int = 4) -> list[Any]:
    """What a function refers to, through its wrappers too. ``deepcopy`` hands it on as it is."""
    if isinstance(value, partial):
        return _captured(value.func, depth)
    if not (depth and inspect.isfunction(value)):
        return []
    variables = inspect.getclosurevars(value)
    own = [*variables.nonlocals.values(), *(value.__defaults__ or ()), inspect.unwrap(value)]
    found = [*own, *variables.globals.values()]
    found += [x for each in own if each is not value for x in _captured(each, depth - 1)]
    return [x.__self__ if inspect.ismethod(x) else x for x in found]
