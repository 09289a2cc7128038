"""A setting saved beside a layer's weights, where it changes their meaning but not their shapes.

Format 1 fixes each layer's registered name, configuration keys and order of weights. Format 2 adds
the stamp of ``estimate`` or ``invert``, format 3 the name of the method, and format 4 the steering
and the weights of a batch norm that the layer replaced.
"""

from typing import Any, NamedTuple

import numpy as np


class Stamp(NamedTuple):
    name: str
    choices: tuple[Any, ...]  # A file holds the index, so only ever append to them.

    def write(self, store: Any, value: Any) -> None:
        store[self.name] = np.array(self.choices.index(value), np.int32)

    def checked(self, store: Any, value: Any, layer_name: str) -> dict[str, Any]:
        """The weights alone, if they were saved with this ``value``. Format 1 does not say."""
        entries, name = {key: store[key] for key in list(store.keys())}, self.name
        if name in entries and (saved := self.choices[int(np.asarray(entries.pop(name)))]) != value:
            raise ValueError(
                f"These weights were saved with {name}={saved!r}, but the layer {layer_name!r} has "
                f"{name}={value!r}. Build it with the setting that they were saved with."
            )
        return entries
