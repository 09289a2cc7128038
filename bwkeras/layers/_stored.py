"""The settings that a layer saves beside its weights, for `bwref._batch.stored` to judge.

Format 1 fixes each layer's registered name, configuration keys and order of weights. Format 2 adds
``estimate`` or ``invert``, and format 3 the method. Format 4 adds ``iterations``, the steering, and
the weights of a batch norm that the layer replaced.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bwref.internal import stored

_CHOICES: dict[str, tuple[Any, ...]] = {
    "iterations": tuple(range(101)),
    "estimate": ("covariance", "whitening"),
    "invert": (False, True),
}
"""A file holds the index of each value, so only ever append to these."""


def write_settings(store: Any, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name == "method":
            store[name] = np.frombuffer(value.encode(), np.uint8)
        else:
            store[name] = np.array(_CHOICES[name].index(value), np.int32)


def without_settings(store: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    """The other entries of ``store``, if it was saved with the layer's ``own`` settings."""
    entries, found = {key: store[key] for key in list(store.keys())}, {}
    if "method" in entries:
        found["method"] = bytes(np.asarray(entries.pop("method"))).decode()
    for name, choices in _CHOICES.items():
        if name in entries:
            found[name] = choices[int(np.asarray(entries.pop(name)))]
    stored.require_same(own, found)
    return entries
