"""How a module's state names its method: by a buffer such as ``method_itn_cor``.

The name says it all, and the value means nothing. So the record survives whatever casts, averages
or broadcasts a state's values, and it fits formats that hold only tensors. Format 1, which
fixes the other keys and a pickled module's attributes, has no record.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from bwref._arrays import torch_private
from bwref._batch.defaults import method_after_loading

_START = "method_"

STEERING = "running_steering"
"""The buffer that format 3 adds, if there is any shrinkage or the momentum is "auto"."""


def name(method: str) -> str:
    return _START + method.replace("-", "_")


def follow(module: Any, state: dict[str, Any], prefix: str, version: int | None) -> str:
    """The method that ``module`` must run after it loads ``state``, which is left naming that.

    Raises:
        ValueError: If the state belongs to a method that the module cannot take on.
    """
    given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
    own, record = _learned(module), module.get_buffer(name(module.method))
    complete = set(own) <= set(given) and "running_var" not in given  # which is a batch norm's
    has_statistics = "running_mean" in own
    if has_statistics or all(x.is_meta for x in own.values()):
        check_assigned(module, record)  # Version 4 of transformers loads through here.
    records = [key for key in given if key.startswith(_START) and "." not in key]
    # Many loaders fill in what a file lacks from the module's own state. Then all that the module
    # has learned is replaced, and the record is not, so it says nothing about the file.
    if complete and has_statistics and not any(_is_same(given[key], own[key]) for key in own):
        records = [key for key in records if not _is_same(given[key], record)]
    # A file's record outweighs the module's own, if such a loader has left both.
    records.sort(key=lambda key: key == name(module.method))

    is_default = module._method_is_default
    if records:
        stored = records[0].removeprefix(_START).replace("_", "-")
        method = method_after_loading(module.method, stored, is_default=is_default)
    elif not complete or (is_default and not own and version != 1):
        return str(module.method)  # Only a part, or nothing. PyTorch reports what is missing.
    elif has_statistics or is_default:
        method = method_after_loading(module.method, None, is_default=is_default)
    else:
        method = module.method  # Parameters alone cannot show that the user's choice is wrong.
    if not (records or has_statistics) and method != module.method:
        warnings.warn(
            f"The state of {prefix[:-1] or type(module).__name__} names no method, so it was taken "
            f"for one of version 0.1, and the module now has `method={method!r}`. If it holds "
            f"only the parameters of a newer module, build this with `method={module.method!r}`.",
            stacklevel=2,
        )
    # The module's own tensor serves, but for where `assign=True` would leave it behind.
    record = torch.zeros(()) if record.is_meta else record.zero_()
    device = next((given[key] for key in own if key in given), record).device
    state.pop(prefix + name(module.method), None)
    state[prefix + name(method)] = record.to(device)
    return method


def check_assigned(module: Any, record: Tensor | None) -> None:
    """Refuse a record that Hugging Face's ``from_pretrained`` made up, since its file lacked it.

    That loader does not show which record the file had instead, so the module cannot follow it.
    """
    loaded = [torch_private.is_from_pretrained(x) for x in _learned(module).values()]
    lacks_record = loaded and all(loaded) and not torch_private.is_from_pretrained(record)
    if lacks_record and module._method_is_default:
        raise ValueError(
            f"This checkpoint does not name the default method, {module.method!r}. Build the "
            f"{type(module).__name__} with the method that it was trained with: in version 0.1 "
            "the default was `method='itn'`."
        )


def _learned(module: Any) -> dict[str, Tensor]:
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    optional = (_START, STEERING, "num_batches_tracked")
    return {key: x for key, x in tensors if not key.startswith(optional)}


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors, or this process's shards of them, lie in the same memory."""
    a, b = (x.to_local() if hasattr(x, "to_local") else x for x in (a, b))
    return bool(torch.is_tensor(a) and a.data_ptr() == b.data_ptr())
