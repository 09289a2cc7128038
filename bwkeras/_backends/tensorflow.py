"""TensorFlow, and ``tf.distribute``."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from bwkeras._backends import keras_private, tensorflow_private
from bwkeras._backends.tensorflow_namespace import TensorFlowNamespace
from bwref.internal import Namespace, Replicas


def namespace(x: Any) -> Namespace:
    return TensorFlowNamespace()


def tensor(value: Any, dtype: str) -> Any:
    value = value.value if isinstance(value, keras.Variable) else value
    return tf.cast(tf.convert_to_tensor(value), dtype)


def replicas(x: Any, synchronized: bool) -> Replicas | None:
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return None
    return Replicas(context.num_replicas_in_sync, lambda x: context.all_reduce("SUM", x))


def warn_when_few(x: Any, axis: int, most: int, message: str) -> None:
    if tensorflow_private.in_xla() or tensorflow_private.is_saving():
        return
    entries = tf.size(x, tf.int64)  # The host knows this without asking the device.

    def warn() -> Any:
        return tf.cond(
            (entries > 0) & (entries <= most * x.shape[axis]),
            lambda: tf.raw_ops.Print(input=0, data=[], message=message, first_n=1),
            lambda: tf.constant(0),
        )

    # A condition that a GPU computed would make the host wait for it.
    with tf.device("CPU:0"):
        # XLA has no operation that prints, and may be given this very graph later.
        tensorflow_private.outside_xla(warn, lambda: tf.constant(0))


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


def forget_traces(layer: keras.Layer) -> None:
    # A layer does not know the models that hold it, so only the garbage collector can find them.
    models = [each for each in gc.get_objects() if issubclass(type(each), keras.Model)]
    for model in models:
        traced = [x for x in ("train", "test", "predict") if getattr(model, f"{x}_function", None)]
        if traced and layer in keras_private.sublayers(model, recursive=True):
            for name in traced:
                getattr(model, f"make_{name}_function")(force=True)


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
