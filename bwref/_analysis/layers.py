"""A layer or a module of any framework, as a function that runs it in training mode."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bwref._arrays.namespaces import namespace_of

Function = Callable[[Any], Any]


def feature_axis(normalizer: Any) -> int:
    """A layer's own axis, or else its framework's usual one."""
    axis = getattr(normalizer, "axis", None)
    if isinstance(axis, int):
        return axis
    is_torch = _is_a(normalizer, "torch.nn", "Module") and not _is_a(normalizer, "keras", "Layer")
    return 1 if is_torch else -1


@contextmanager
def in_training(normalizer: Function) -> Iterator[Function]:
    """The layer is left as it is. A plain function stands for itself."""
    # On PyTorch's backend a Keras layer is a module too, so it comes first.
    if _is_a(normalizer, "keras", "Layer"):
        with _keeping_torch_state(normalizer):
            yield _on_keras(normalizer)
    elif _is_a(normalizer, "torch.nn", "Module"):
        with _on_torch(normalizer) as function:
            yield function
    elif _is_a(normalizer, "flax.nnx", "Module"):
        (clone := sys.modules["flax.nnx"].clone(normalizer)).train()
        yield lambda batch: clone(_as_numpy(batch))
    else:
        yield normalizer


def _is_a(value: Any, module: str, name: str) -> bool:
    """A framework that has not been imported cannot have made ``value``."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _as_numpy(array: Any) -> Any:
    xp = namespace_of(array)
    return xp.to_numpy(xp.stop_gradient(array))


@contextmanager
def _keeping_torch_state(layer: Any) -> Iterator[None]:
    """A Keras layer may wrap PyTorch's modules, whose state Keras's scopes do not cover."""
    modules = list(layer.modules()) if _is_a(layer, "torch.nn", "Module") else []
    modes = [module.training for module in modules]
    buffers = [(x, x.clone()) for module in modules for x in module.buffers(recurse=False)]
    try:
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for buffer, value in buffers:
            buffer.copy_(value)


def _on_keras(layer: Any) -> Function:
    keras = sys.modules["keras"]
    if not layer.trainable:
        raise ValueError(
            f"The layer {layer.name!r} is frozen, so even in training it goes by its moving "
            "statistics, which have no noise. Set `trainable = True`."
        )
    layer = layer if layer.built else type(layer).from_config(layer.get_config())
    updates: list[tuple[Any, Any]] = []

    def run(batch: Any) -> Any:
        x = keras.ops.convert_to_tensor(_as_numpy(batch), layer.variable_dtype)
        if not layer.built:
            layer(x, training=False)
        # Each call goes on from the one before, so that seeds advance.
        with keras.StatelessScope(updates) as scope:
            y = layer(x, training=True)
        values = ((variable, scope.get_current_value(variable)) for variable in layer.variables)
        updates[:] = [(variable, value) for variable, value in values if value is not None]
        return keras.ops.convert_to_numpy(keras.ops.cast(y, layer.variable_dtype))

    return run


@contextmanager
def _on_torch(module: Any) -> Iterator[Function]:
    torch, module = sys.modules["torch"], copy.deepcopy(module).train()
    tensors = (*module.parameters(), *module.buffers())
    like = next((x for x in tensors if x.is_floating_point()), torch.empty(0))

    def run(batch: Any) -> Any:
        x = torch.tensor(_as_numpy(batch), dtype=like.dtype, device=like.device)
        return module(x).double().cpu().numpy()

    with torch.no_grad(), torch.random.fork_rng([like.device] if like.is_cuda else []):
        yield run
