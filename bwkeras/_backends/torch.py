"""PyTorch, and the default process group of ``torch.distributed``."""

import keras
import torch
from torch import distributed

from bwkeras._backends.replicas import Replicas
from bwref._namespaces import Array, Namespace
from bwref._namespaces.torch import TorchNamespace


def namespace(x: Array) -> Namespace:
    return TorchNamespace(x.device)


def tensor(value: Array, dtype: str) -> Array:
    value = value.value if isinstance(value, keras.Variable) else value
    if not torch.is_tensor(value):
        value = keras.ops.convert_to_tensor(value, dtype)
    return value.to(getattr(torch, dtype))


def replicas(xp: Namespace) -> Replicas | None:
    if not (distributed.is_available() and distributed.is_initialized()):
        return None

    def exchange(x: Array) -> Array:
        total = x.clone()
        distributed.all_reduce(total)
        return total

    def all_reduce(x: Array) -> Array:
        return xp.with_gradient(exchange, lambda upstream, _: (all_reduce(upstream),), (x,), x)

    count = distributed.get_world_size()
    return Replicas(xp, count, all_reduce) if count > 1 else None
