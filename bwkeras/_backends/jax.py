"""JAX."""

import jax
import jax.numpy as jnp
import keras

from bwkeras._backends.replicas import Replicas
from bwref._namespaces import Array, Namespace
from bwref._namespaces.jax import JaxNamespace


def namespace(x: Array) -> Namespace:
    return JaxNamespace()


def tensor(value: Array, dtype: str) -> Array:
    value = value.value if isinstance(value, keras.Variable) else value
    return jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtype))


def replicas(xp: Namespace) -> Replicas | None:
    # Under keras.distribution an array is the global batch, and the compiler adds the exchanges.
    return None
