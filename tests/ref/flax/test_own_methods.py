"""Registered methods in the Flax module."""

import jax
import numpy as np
import pytest
from flax import nnx

from bwref.flax import BatchWhitening
from tests.support import oracle
from tests.support.own_methods import SAME_AS, registered  # noqa: F401


@pytest.mark.slow
def test_outputs_and_gradients(rng):
    x, dy = oracle.correlated(rng, (40, 4)), rng.normal(size=(40, 4))

    def loss(x):
        y = BatchWhitening(4, method="own-cd", rngs=nnx.Rngs(0))(x)
        return (dy * y).sum(), y

    dx, y = jax.jit(jax.grad(loss, has_aux=True))(x.astype(np.float32))
    oracle.assert_close(y, oracle.whiten(x, SAME_AS["own-cd"]), 1e-5)
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, SAME_AS["own-cd"]), x, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "own"), [("own-cd", "own-zca"), ("own-cd", "itn-cor"), ("itn-cor", "own-cd")]
)
def test_a_state_loads_only_with_its_method(stored, own):
    source, module = (BatchWhitening(4, method=x, rngs=nnx.Rngs(0)) for x in (stored, own))
    with pytest.raises(ValueError, match=f"method='{stored}'"):
        nnx.merge(nnx.graphdef(module), nnx.state(source))(np.ones((8, 4)))
    with pytest.raises(ValueError, match=f"method='{stored}'"):
        nnx.update(module, nnx.state(source))
