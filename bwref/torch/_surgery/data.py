"""Users' data as the arguments of a module's ``forward``, a batch at a time."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from bwref._arrays.checks import check_count
from bwref._arrays.labels import holds_batches
from bwref._arrays.torch_private import tree_leaves, tree_map, wrapped
from bwref.torch._surgery.tree import typical_tensor

_MAX_HELD_BYTES = 2**30


class Arguments(NamedTuple):
    """One batch, as what ``forward`` is called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def size(self) -> int:
        """The number of examples, going by the first tensor."""
        return next((len(x) for x in tree_leaves(self) if _has_rows(x)), 1)

    def take(self, rows: Any) -> Any:
        return tree_map(lambda x: x[rows] if _has_rows(x) else x, self)

    def to(self, like: torch.Tensor) -> Any:
        """The batch as tensors, on the device of ``like``."""

        def moved(x: Any) -> Any:
            x = torch.tensor(np.ascontiguousarray(x)) if isinstance(x, np.ndarray) else x
            if not torch.is_tensor(x):
                return x
            # float64 is NumPy's default, which no float32 module takes.
            return x.to(like.device, like.dtype if x.dtype == torch.float64 else x.dtype)

        return tree_map(moved, self)

    def pass_to(self, module: nn.Module, subject: str = "The module") -> Any:
        # A module may work on its input in place.
        args, kwargs = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, tuple(self))
        try:
            return module(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            shapes = tree_map(
                lambda x: list(x.shape) if torch.is_tensor(x) else x, self.kwargs or self.args
            )
            raise ValueError(
                f"{subject} fails on a batch of `data` whose arguments have the shapes {shapes}: "
                f"{error}"
            ) from error


def batches(module: nn.Module, data: Any, batch_size: int = 256) -> Iterator[Arguments]:
    """The batches of ``data``, on the module's device. There is at least one."""
    batch_size = check_count("batch_size", batch_size, 1)
    signature = inspect.signature(_unwrapped(module).forward)
    is_flat_tuple = isinstance(data, tuple) and all(map(_is_array, data))
    has_one_input = is_flat_tuple and len(_inputs(signature, data).args) == 1
    if has_one_input and holds_batches([[part] for part in data]):
        data = list(data)
    like = typical_tensor(module)
    found = (_inputs(signature, batch).to(like) for batch in _split(data, batch_size))
    if (first := next(found, None)) is None:
        raise ValueError("`data` holds no batches. If it is an iterator, it may be used up.")
    return itertools.chain([first], found)


def first_batches(module: nn.Module, data: Any, wanted: int) -> list[Arguments]:
    """Copies on the CPU of the first batches, until they hold ``wanted`` examples or 1 GiB."""
    held, examples, size = [], 0, 0
    for batch in batches(module, data):
        # A loader may write every batch into the same memory.
        held.append(
            tree_map(lambda x: x.detach().to("cpu", copy=True) if _is_array(x) else x, batch)
        )
        examples += batch.size
        size += sum(x.numel() * x.element_size() for x in tree_leaves(batch) if _is_array(x))
        if examples >= wanted or size >= _MAX_HELD_BYTES:
            break
    return held


def joined(parts: Sequence[Arguments]) -> Any:
    """One batch with the examples of all these."""
    for part in parts:
        if {len(x) for x in tree_leaves(part) if _has_rows(x)} != {part.size}:
            raise ValueError(
                "The inputs in each batch of `data` must be tensors with the examples on their "
                "first axis, so that other batches can be drawn from them"
            )
    try:
        return tree_map(lambda *same: torch.cat(same) if _has_rows(same[0]) else same[0], *parts)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"The batches of `data` must be padded to one shape: {error}") from error


def _has_rows(x: Any) -> bool:
    return _is_array(x) and x.ndim > 0


def _unwrapped(module: nn.Module) -> Any:
    """The module whose ``forward`` tells the arguments: a wrapper's takes ``*args, **kwargs``."""
    inside, children = wrapped(module), list(module.children())
    kinds = [each.kind for each in inspect.signature(module.forward).parameters.values()]
    passes_all_on = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    if inside is None and passes_all_on and len(children) == 1:
        inside = children[0]
    return module if inside is None else _unwrapped(inside)


def _is_array(x: Any) -> bool:
    return isinstance(x, torch.Tensor | np.ndarray)


def _split(data: Any, batch_size: int) -> Iterator[Any]:
    if isinstance(data, IterableDataset):
        raise TypeError("`data` is an IterableDataset, which gives no batches. Use a DataLoader.")
    order = torch.Generator().manual_seed(0)
    if isinstance(data, Dataset):
        yield from DataLoader(data, batch_size, shuffle=True, generator=order)
    elif _is_array(data) or isinstance(data, tuple | Mapping):
        data = dict(data) if isinstance(data, Mapping) else data
        lengths = {len(x) if _has_rows(x) else None for x in tree_leaves(data)}
        if len(lengths) != 1 or (length := lengths.pop()) is None:
            raise ValueError(
                "A tuple or dict in `data` must hold tensors or arrays of one length. "
                "Batches go in a list."
            )
        # Sorted data would bias the first batches' statistics, which later norms go by.
        parts = torch.randperm(length, generator=order).split(batch_size) if length else ()
        yield from (_rows(data, part.sort().values.numpy()) for part in parts)
    elif isinstance(data, str) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be a tensor, an array, a Dataset, or batches such as a DataLoader's. "
            f"Received: {type(data).__name__}"
        )
    else:
        yield from data


def _rows(data: Any, indices: Any) -> Any:
    return tree_map(lambda x: x[indices], data)


def _inputs(signature: inspect.Signature, batch: Any) -> Arguments:
    """As much of a batch as ``forward`` requires. The rest is taken for labels."""
    if isinstance(batch, Arguments):
        return batch
    parameters = signature.parameters.values()
    positional = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    required = max(1, sum(x.default is x.empty for x in positional))
    if isinstance(batch, Mapping):
        named = {name: x for name, x in batch.items() if name in signature.parameters}
        return Arguments((), named) if named else Arguments((dict(batch),), {})
    if not isinstance(batch, list | tuple):
        return Arguments((batch,), {})
    # ((x1, x2), y) or ({"x1": ...}, y)
    nested = bool(batch) and isinstance(batch[0], list | tuple) and len(positional) >= len(batch[0])
    if nested:
        return Arguments(tuple(batch[0]), {})
    if batch and isinstance(batch[0], Mapping) and set(batch[0]) & set(signature.parameters):
        return _inputs(signature, batch[0])
    return Arguments(tuple(batch[:required]), {})
