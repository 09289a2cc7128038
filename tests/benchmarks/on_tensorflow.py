"""Running a layer on TensorFlow, in graph mode or under XLA."""

import tensorflow as tf

tf.get_logger().setLevel("ERROR")  # Each contender is traced anew, which it warns of.

VERSION = f"TensorFlow {tf.__version__}"
GPUS = tf.config.get_visible_devices("GPU")
GPU = tf.config.experimental.get_device_details(GPUS[0])["device_name"] if GPUS else None


def compiled(function, mode, *arguments):
    """A function of no arguments that returns when ``function(*arguments)`` has been computed."""
    function = tf.function(function, jit_compile=mode == "xla", autograph=False)

    def run():
        result = function(*arguments)
        if GPU:
            tf.test.experimental.sync_devices()
        return result

    run.hlo = lambda: function.experimental_get_compiler_ir(*arguments)("optimized_hlo")
    return run


def training(layer, mode, x, dy):
    def step(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, [x, *(w.value for w in layer.trainable_weights)], dy)

    return compiled(step, mode, x, dy)


def train_step(model, mode, x, labels):
    return compiled(model.train_step, mode, (x, labels))


def inference(layer, mode, x):
    return compiled(layer, mode, x)


def saved_entries(layer, x):
    """The entries in the tensors of the forward pass that the backward pass reads."""
    sizes = {}

    def step(x, dy):
        graph = tf.compat.v1.get_default_graph()
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        forward = set(graph.get_operations())
        tape.gradient(y, [x, *(w.value for w in layer.trainable_weights)], dy)
        for op in set(graph.get_operations()) - forward:
            for tensor in op.inputs:
                if tensor.op in forward and tensor is not dy and op.type != "Shape":
                    sizes[tensor.name] = tensor.shape.num_elements() or 0

    tf.function(step, autograph=False).get_concrete_function(x, x + 1)
    return sum(sizes.values())


def peak_gpu_bytes(function):
    tf.config.experimental.reset_memory_stats("GPU:0")
    before = tf.config.experimental.get_memory_info("GPU:0")["current"]
    function()
    return tf.config.experimental.get_memory_info("GPU:0")["peak"] - before
