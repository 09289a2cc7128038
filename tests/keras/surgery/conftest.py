import gc

import pytest

from tests.keras.surgery.backends import pytest_pycollect_makeitem  # noqa: F401
from tests.support.harness import BACKEND


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_operations():
    """Eagerly, JAX keeps machine code for every operation and shape, which comes to gigabytes."""
    yield
    if BACKEND == "jax":
        import jax

        jax.clear_caches()
        gc.collect()
