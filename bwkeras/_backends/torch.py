"""PyTorch, and the default process group of ``torch.distributed``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import torch

from bwref.internal import Replicas, is_dtensor, namespace_of, torch_replicas


def replicas(x: Any, synchronized: bool) -> Replicas | None:
    # Under `ModelParallel` a DTensor is the global batch, and PyTorch adds the exchanges.
    return None if is_dtensor(x) else torch_replicas(namespace_of(x))


def tensor(value: Any, dtype: str) -> Any:
    value = value.value if isinstance(value, keras.Variable) else value
    # This also moves a host tensor to Keras's device, as a stock layer's operations do.
    if not torch.is_tensor(value) or value.is_cpu:
        return keras.ops.convert_to_tensor(value, dtype)
    return value.to(getattr(torch, dtype))


@contextmanager
def keeping_native_state(layers: Sequence[Any]) -> Iterator[None]:
    # A Keras layer is a module here, and so reaches the modules that it wraps.
    modes = {module: module.training for layer in layers for module in layer.modules()}
    buffers = [(x, x.clone()) for module in modes for x in module.buffers(recurse=False)]
    try:
        with torch.no_grad(), _own_generators():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        with torch.no_grad():
            for buffer, value in buffers:
                buffer.copy_(value)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with _own_generators():
        torch.manual_seed(seed)
        yield


def _own_generators() -> Any:
    """Keras's unseeded dropout draws from PyTorch's generators. This scope restores them."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(gpus)


def train_step(model: keras.Model, step: Callable[[Any], Any], *arguments: Any) -> Any:
    return step(*arguments)


def replica_in_fit() -> tuple[Any, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise RuntimeError("A GAN does not train under torch.distributed. Use TensorFlow or JAX.")
    return 0, 1


def descend(
    model: keras.Model, optimizer: Any, weights: Sequence[Any], loss_of: Callable[[], Any]
) -> Any:
    loss = loss_of()
    gradients = torch.autograd.grad(optimizer.scale_loss(loss), [w.value for w in weights])
    with torch.no_grad():
        optimizer.apply(list(gradients), weights)
    return loss.detach()
