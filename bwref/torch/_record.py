"""How a module's state records its settings, for `bwref._batch.stored` to judge.

A buffer's name, such as ``method_itn_cor``, holds the method, and its value the iterations. So the
record fits formats that hold only tensors, and survives casts and averages of a state. Format 1,
which fixes the other keys and a pickled module's attributes, has no record. In format 2 its value
is 0.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bwref._arrays import torch_private
from bwref._arrays.checks import MAX_ITERATIONS
from bwref._arrays.namespaces.base import is_dtensor
from bwref._batch import stored

_START = "method_"

STEERING = "running_steering"
"""The buffer that format 3 adds, if there is any shrinkage or the momentum is "auto"."""


def name(method: str) -> str:
    return _START + method.replace("-", "_")


def check_state(module: Any, state: dict[str, Any], prefix: str, version: int | None) -> None:
    """Refuse a ``state`` of other settings. One that fits is given the module's own record."""
    given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
    own, record = _learned(module), module.get_buffer(name(module.method))
    is_complete = set(own) <= set(given) and "running_var" not in given  # which is a batch norm's
    has_statistics = "running_mean" in own
    if has_statistics or all(x.is_meta for x in own.values()):
        check_assigned(module, record)  # Version 4 of transformers loads through here.
    records = {key: x for key, x in given.items() if key.startswith(_START) and "." not in key}
    # Many loaders fill in what a file lacks from the module's own state. Then all that the module
    # has learned is replaced, and the record is not, so it says nothing about the file.
    if is_complete and has_statistics and not any(_is_same(given[key], own[key]) for key in own):
        records = {key: x for key, x in records.items() if not _is_same(x, record)}
    if not (records or (is_complete and (own or version == 1))):
        return  # Only a part, or nothing. PyTorch reports what is missing.
    _require_same(module, records)
    device = next((given[key] for key in (*own, *records) if key in given), record).device
    state[prefix + name(module.method)] = torch.tensor(float(module.iterations), device=device)


def check_assigned(module: Any, record: Tensor) -> None:
    """Check what Hugging Face's ``from_pretrained`` assigns. It makes up what a file lacks."""
    loaded = [torch_private.is_from_pretrained(x) for x in _learned(module).values()]
    if torch_private.is_from_pretrained(record):
        _require_same(module, {name(module.method): record})
    elif loaded and all(loaded):
        _require_same(module, {})


def _require_same(module: Any, records: Mapping[str, Tensor]) -> None:
    found: dict[str, Any] = {}
    if records:
        # A file's record outweighs the module's own, if a loader has left both.
        key = min(records, key=lambda key: key == name(module.method))
        method = key.removeprefix(_START).replace("_", "-")
        iterations = 0 if records[key].is_meta else round(float(records[key]), 3)
        is_recorded = iterations in range(1, MAX_ITERATIONS + 1)
        found = stored.meaning(method, int(iterations)) if is_recorded else {"method": method}
    stored.require_same(stored.meaning(module.method, module.iterations), found)


def _learned(module: Any) -> dict[str, Tensor]:
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    optional = (_START, STEERING, "num_batches_tracked")
    return {key: x for key, x in tensors if not key.startswith(optional)}


def _is_same(a: Any, b: Any) -> bool:
    """Whether two tensors, or this process's shards of them, lie in the same memory."""
    a, b = (x.to_local() if is_dtensor(x) else x for x in (a, b))
    return bool(torch.is_tensor(a) and a.data_ptr() == b.data_ptr())
