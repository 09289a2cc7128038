from collections import deque

import tensorflow as tf
from tensorflow.python.distribute.input_lib import DistributedDataset

MODES = ("eager", "xla", "graph")

# Two logical devices for the tests of tf.distribute. This must precede TensorFlow's first op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

# TensorFlow can crash when it frees an iterator over several devices while that is prefetching, and
# Keras's `fit` drops such iterators right after their first batch. On a busy machine it happens in
# about one `fit` of some hundreds, with no layer involved. So each is kept until it is idle.
_distributed_iterators = deque(maxlen=4)


def _kept_iterator(dataset, make_iterator=DistributedDataset.__iter__):
    _distributed_iterators.append(make_iterator(dataset))
    return _distributed_iterators[-1]


DistributedDataset.__iter__ = _kept_iterator


def compiled(function, mode):
    if mode == "eager":
        return function
    return tf.function(function, jit_compile=mode == "xla", autograph=False)


def gradients(function, x, weights):
    """The output of ``function(x) -> (loss, output)``, and the loss's gradients."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss, output = function(x)
    return output, tape.gradient(loss, [x, *(weight.value for weight in weights)])


def stepper(layer, mode, training, shape):
    def step(x, dy, mask):
        def loss(x):
            y = layer(x, training=training, mask=mask)
            return tf.reduce_sum(tf.cast(y, dy.dtype) * dy), y

        return gradients(loss, x, layer.trainable_weights)

    function = compiled(step, mode)

    def run(*arrays):
        x, dy, mask = (None if a is None else tf.constant(a) for a in arrays)
        if shape is None or mode == "eager":
            return function(x, dy, mask)
        specs = (tf.TensorSpec(shape, tensor.dtype) for tensor in (x, dy))
        mask_spec = None if mask is None else tf.TensorSpec([None] * len(mask.shape), tf.bool)
        return function.get_concrete_function(*specs, mask_spec)(x, dy, mask)

    return run


def penalty_gradients(layer, mode, x, dy):
    """The gradients of ‖∇ₓ Σ dy · sin(y)‖², for x and the weights."""

    def penalty(x):
        loss = lambda x: (tf.reduce_sum(dy * tf.sin(layer(x, training=True))), None)  # noqa: E731
        return tf.reduce_sum(gradients(loss, x, [])[1][0] ** 2), None

    step = compiled(lambda x: gradients(penalty, x, layer.trainable_weights)[1], mode)
    return step(tf.constant(x))
