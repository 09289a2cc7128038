"""A whitening layer's method: its default, and its record in the saved weights."""

from typing import Any

import keras
import numpy as np

from bwkeras._backends import backend, statistics_dtype
from bwref.internal import DEFAULT_METHOD, canonical_name, method_after_loading


class LayerWithMethod(keras.layers.Layer):
    """Saves the name of its method beside its weights, and refuses those of another method.

    If the method was left to the default, the layer takes on that of an older default's weights.
    """

    def __init__(self, method: str | None, **kwargs: Any) -> None:
        # Float32 inputs must not be narrowed.
        super().__init__(**{**kwargs, "autocast": False})
        self._has_default_method = method is None
        self.method = DEFAULT_METHOD if method is None else canonical_name(method)

    def _read(self, value: Any) -> Any:
        return None if value is None else backend.tensor(value, statistics_dtype(self))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["method"] = np.frombuffer(canonical_name(self.method).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        weights = {key: store[key] for key in list(store.keys())}
        stored = bytes(np.asarray(weights.pop("method"))).decode() if "method" in weights else None
        own = canonical_name(self.method)
        method = method_after_loading(own, stored, is_default=self._has_default_method)
        super().load_own_variables(weights)
        if method != own:
            self.method = method
            backend.forget_traces(self)
