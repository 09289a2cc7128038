"""Array namespaces. A framework's is imported only when one of its arrays arrives."""

import sys
from typing import Any

import array_api_compat
import numpy as np

from bwref._arrays.namespaces.base import Array, Namespace, has_tf32

__all__ = ["Array", "Namespace", "has_tf32", "is_tensorflow_tensor", "namespace_of"]


def is_tensorflow_tensor(x: Any) -> bool:
    """A variable, and a ragged or sparse tensor, count too."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and not isinstance(x, np.ndarray) and bool(tf.is_tensor(x))


def namespace_of(x: Any) -> Namespace:
    if array_api_compat.is_jax_array(x):
        from bwref._arrays.namespaces.jax import JaxNamespace

        return JaxNamespace()
    if array_api_compat.is_torch_array(x):
        from bwref._arrays.namespaces.torch import TorchNamespace

        return TorchNamespace(x.device)
    if is_tensorflow_tensor(x):
        from bwref._arrays.namespaces.tensorflow import TensorFlowNamespace

        return TensorFlowNamespace()
    return Namespace(array_api_compat.array_namespace(x), array_api_compat.device(x))
