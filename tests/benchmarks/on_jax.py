"""Running a layer on JAX, under ``jit``."""

import jax

VERSION = f"JAX {jax.__version__}"
GPU = None if jax.default_backend() == "cpu" else jax.devices()[0].device_kind


def compiled(function, mode, *arguments):
    """A function of no arguments that returns when ``function(*arguments)`` has been computed."""
    function = jax.jit(function)

    def run():
        return jax.block_until_ready(function(*arguments))

    run.analyse = lambda: function.lower(*arguments).compile().memory_analysis()
    run.hlo = lambda: function.lower(*arguments).compile().as_text()
    return run


def values(layer):
    groups = (layer.trainable_variables, layer.non_trainable_variables)
    return [[variable.value for variable in variables] for variables in groups]


def forward(layer, weights, state, x):
    def call(weights, x):
        return layer.stateless_call(weights, state, x, training=True)

    return jax.vjp(call, weights, x, has_aux=True)


def training(layer, mode, x, dy):
    def step(weights, state, x, dy):
        y, pullback, state = forward(layer, weights, state, x)
        return y, pullback(dy), state

    return compiled(step, mode, *values(layer), x, dy)


def train_step(model, mode, x, labels):
    others = (model.optimizer.variables, model.metrics_variables)
    state = (*values(model), *([variable.value for variable in each] for each in others))
    return compiled(model.train_step, mode, state, (x, labels))


def inference(layer, mode, x):
    return compiled(lambda *arguments: layer.stateless_call(*arguments)[0], mode, *values(layer), x)


def saved_entries(layer, x):
    """The entries in the arrays that the pullback holds."""
    _, pullback, _ = forward(layer, *values(layer), x)
    return sum({id(leaf): leaf.size for leaf in jax.tree.leaves(pullback)}.values())


def peak_gpu_bytes(function):
    plan = function.analyse()
    return plan.temp_size_in_bytes + plan.output_size_in_bytes
