"""What the oldest supported Python and frameworks lack. `.ci/versions` runs the tests on them."""

import sys

HAS_FLAX = sys.version_info >= (3, 11)
"""No Flax that `bwref.flax` supports can be installed on Python 3.10."""


def jax_float64(enabled=True):
    """A scope in which JAX has float64. JAX 0.6 still calls it experimental."""
    import jax.experimental

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(enabled)


def pytest_ignore_collect(collection_path):
    if not HAS_FLAX and collection_path.name in ("flax", "flax.py", "test_flax_module.py"):
        return True
    return None
