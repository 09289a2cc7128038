"""Training on every visible GPU, in the precision asked for."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwref.internal import has_tf32

POLICIES = ("auto", "float32", "mixed_bfloat16", "mixed_float16")

_BACKEND = keras.backend.backend()
_framework = importlib.import_module(_BACKEND)


def accelerators() -> list[Any]:
    if _BACKEND == "tensorflow":
        return list(_framework.config.list_logical_devices("GPU"))
    if _BACKEND == "jax":
        return [device for device in _framework.devices() if device.platform != "cpu"]
    # PyTorch needs a process for each GPU, so it trains on one.
    return ["cuda"] if _framework.cuda.is_available() else []


def resolve(policy: str) -> str:
    """`auto` is mixed precision where that is faster. Bfloat16 needs no loss scaling."""
    if policy != "auto":
        return policy
    found = accelerators()
    return "mixed_bfloat16" if found and all(map(_has_bfloat16, found)) else "float32"


def _has_bfloat16(device: Any) -> bool:
    if _BACKEND == "tensorflow":
        config = _framework.config
        details = map(config.experimental.get_device_details, config.get_visible_devices("GPU"))
        return all(has_tf32(each.get("compute_capability")) for each in details)
    if _BACKEND == "jax":
        return has_tf32(getattr(device, "compute_capability", None))
    return bool(_framework.cuda.is_bf16_supported(including_emulation=False))


@cache
def strategy(*devices: Any) -> Any:
    """The process's one strategy. A second would reuse the first's collective keys, and fail."""
    return _framework.distribute.MirroredStrategy(list(devices))


def predict(model: keras.Model, x: NDArray[Any]) -> NDArray[Any]:
    """The model's output for one batch, whatever the number of devices."""
    # JAX needs an equal share for each device, and TensorFlow returns a copy from each.
    count = len(accelerators()) or 1
    filled = np.resize(x, (len(x) + -len(x) % count, *x.shape[1:]))
    return np.asarray(model.predict_on_batch(filled))[: len(x)]


@contextmanager
def scope(policy: str) -> Iterator[bool]:
    """Models built in here use `policy` and all GPUs. Yields whether norms must synchronize."""
    found = accelerators()
    with ExitStack() as stack:
        stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy(policy)
        mirrored = len(found) > 1 and _BACKEND == "tensorflow"
        if mirrored:
            stack.enter_context(strategy(*found).scope())
        elif len(found) > 1:
            stack.enter_context(keras.distribution.DataParallel(devices=found).scope())
        yield mirrored
