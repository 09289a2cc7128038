"""TensorFlow, and ``tf.distribute``."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from bwref.internal import Replicas


def tensor(value: Any, dtype: str) -> Any:
    value = value.value if isinstance(value, keras.Variable) else value
    return tf.cast(tf.convert_to_tensor(value), dtype)


def replicas(x: Any, synchronized: bool) -> Replicas | None:
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return None
    return Replicas(context.num_replicas_in_sync, lambda x: context.all_reduce("SUM", x))


@contextmanager
def keeping_native_state(layers: Sequence[Any]) -> Iterator[None]:
    held = [value for layer in layers for value in vars(layer).values()]
    before = [(value, value.read_value()) for value in held if isinstance(value, tf.Variable)]
    try:
        yield
    finally:
        for variable, value in before:
            variable.assign(value)


def seeded(seed: int) -> AbstractContextManager[None]:
    return nullcontext()


def train_step(model: keras.Model, step: Callable[[Any], Any], *arguments: Any) -> Any:
    return step(*arguments)


def replica_in_fit() -> tuple[Any, int]:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group, context.num_replicas_in_sync


def descend(
    model: keras.Model, optimizer: Any, weights: Sequence[Any], loss_of: Callable[[], Any]
) -> Any:
    with tf.GradientTape() as tape:
        loss = loss_of()
        scaled = optimizer.scale_loss(loss / replica_in_fit()[1])  # Their gradients are summed.
    optimizer.apply(tape.gradient(scaled, weights), weights)
    return loss
