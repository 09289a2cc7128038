"""What the Flax module stored still gives its recorded outputs."""

import pytest
from flax import nnx, serialization

import bwref.flax
from tests.stored.modules import EXPECTED, FOLDER, each_stored
from tests.support.oracle import assert_close


@pytest.mark.slow
@each_stored
def test_a_flax_state(name, settings):
    module = bwref.flax.BatchWhitening(10, **settings, rngs=nnx.Rngs(0))
    values = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    assert set(values) == set(nnx.state(module))
    nnx.update(module, values)
    assert_close(module(EXPECTED["x"], use_running_average=True), EXPECTED[f"flax-{name}"], 1e-5)
