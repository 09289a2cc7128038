from inspect import signature

import jax
import jax.numpy as jnp

from tests.support.versions import jax_float64

MODES = ("jit",)  # Eagerly, JAX compiles each op by itself, so only a few tests ask for that.
float64 = jax_float64

# For the tests of sharding. This must precede JAX's first array.
jax.config.update("jax_num_cpu_devices", 2)


def compiled(function, mode):
    return function if mode == "eager" else jax.jit(function)


def values(variables):
    return [variable.value for variable in variables]


def stepper(layer, mode, training, shape):
    # Keras 3.12's `stateless_call` would pass the flag on to a `call` that takes none.
    flag = {"training": training} if "training" in signature(layer.call).parameters else {}

    def loss(x, weights, state, dy, mask):
        y, state = layer.stateless_call(weights, state, x, **flag, mask=mask)
        return jnp.sum(y * dy), (y, state)

    function = compiled(jax.grad(loss, argnums=(0, 1), has_aux=True), mode)

    def run(x, dy, mask):
        weights, state = values(layer.trainable_variables), values(layer.non_trainable_variables)
        (dx, d_weights), (y, state) = function(jnp.asarray(x), weights, state, dy, mask)
        for variable, value in zip(layer.non_trainable_variables, state, strict=True):
            variable.assign(value)
        return y, [dx, *d_weights]

    return run


def penalty_gradients(layer, mode, x, dy):
    """The gradients of ‖∇ₓ Σ dy · sin(y)‖², for x and the weights."""

    def loss(x, weights):
        state = values(layer.non_trainable_variables)
        return jnp.sum(dy * jnp.sin(layer.stateless_call(weights, state, x, training=True)[0]))

    step = jax.grad(lambda x, weights: jnp.sum(jax.grad(loss)(x, weights) ** 2), argnums=(0, 1))
    dx, d_weights = compiled(step, mode)(jnp.asarray(x), values(layer.trainable_variables))
    return [dx, *d_weights]
