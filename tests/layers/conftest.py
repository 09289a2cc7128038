import keras
import pytest

from tests.layers.harness import MODES

# Tests of one framework's own features are collected in the run on that backend.
collect_ignore = [
    f"on_{name}" for name in ("tensorflow", "jax", "torch") if name != keras.backend.backend()
]


@pytest.fixture(params=MODES)
def mode(request):
    return request.param
