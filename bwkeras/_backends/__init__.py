"""The glue between bwref's kernels and the active Keras backend.

Each backend's module has three functions:

- ``namespace(x)``: the ``xp`` for the tensor ``x``, with the backend's custom gradient.
- ``tensor(value, dtype)``: a variable, an array or a tensor, as a native tensor of ``dtype``.
  ``keras.ops`` is avoided, since it turns float64 into float32 on JAX and PyTorch.
- ``replicas(xp)``: the `Replicas` that run this step, or None if one program sees the whole batch.
"""

import importlib

import keras

__all__ = ["backend"]

_SUPPORTED = ("tensorflow", "jax", "torch")

if keras.backend.backend() not in _SUPPORTED:
    raise ImportError(
        f"bwkeras runs on the Keras backends {_SUPPORTED}. "
        f"Received: KERAS_BACKEND={keras.backend.backend()!r}"
    )

backend = importlib.import_module(f"{__name__}.{keras.backend.backend()}")
