"""Nests of tuples, taken apart into their arrays and put together again.

A nest holds arrays, None, and further tuples, named or not. Both functions run in every step, so
they loop instead of recursing.
"""

from collections.abc import Iterable
from typing import Any

Structure = tuple[Any, ...]
"""A nest without its arrays, each tuple after its parts: `_ARRAY`, None, or (type, length)."""

_ARRAY = "array"


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """The nest's arrays from left to right, and its structure, which is hashable."""
    arrays: list[Any] = []
    structure: list[Any] = []
    pending = [nest]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            structure.append((type(item), len(item)))
            pending.extend(item)
        elif item is None:
            structure.append(None)
        else:
            structure.append(_ARRAY)
            arrays.append(item)
    return arrays[::-1], tuple(structure[::-1])


def unflatten(structure: Structure, arrays: Iterable[Any]) -> Any:
    """Undo `flatten`."""
    remaining = iter(arrays)
    finished: list[Any] = []
    for item in structure:
        if isinstance(item, tuple):
            kind, length = item
            start = len(finished) - length
            parts = finished[start:]
            finished[start:] = [tuple(parts) if kind is tuple else kind(*parts)]
        else:
            finished.append(None if item is None else next(remaining))
    return finished[0]
