import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bwref.flax import BatchWhitening
from tests.support.native_modules import Contract

pytestmark = pytest.mark.slow


@nnx.jit
def step(module, x, dy, mask):
    def loss(module, x):
        y = module(x, mask=mask)
        return jnp.sum(y.astype(dy.dtype) * dy), y

    (d_module, dx), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(module, x)
    return y, dx, [d_module[name][...] for name in ("scale", "bias")]


class TestModule(Contract):
    examples = 6  # JAX compiles every operation anew for each shape.
    wide = False

    def float64(self):
        return jax.enable_x64()

    def make(self, features, dtype="float32", epsilon=1e-3, **arguments):
        wide = "float64" if dtype == "float64" else "float32"
        return BatchWhitening(
            features, epsilon=epsilon, dtype=dtype, param_dtype=wide, rngs=nnx.Rngs(0), **arguments
        )

    def run(self, module, x, dy=None, training=True, mask=None):
        dy = np.random.default_rng(2).normal(size=x.shape) if dy is None else dy
        module.train() if training else module.eval()
        return jax.device_get(step(module, x, dy.astype(module.param_dtype), mask))

    def statistics(self, module):
        return [np.asarray(getattr(module, name)[...]) for name in ("mean", module.estimate)]

    def set_recovery(self, module, weight, bias):
        module.scale[...], module.bias[...] = weight.astype("float32"), bias.astype("float32")
