"""Array namespaces. A framework's is imported only when one of its arrays arrives."""

import array_api_compat

from bwref._namespaces.base import Array, Namespace

__all__ = ["Array", "Namespace", "namespace_of"]


def namespace_of(x: Array) -> Namespace:
    if array_api_compat.is_jax_array(x):
        from bwref._namespaces.jax import JaxNamespace

        return JaxNamespace()
    if array_api_compat.is_torch_array(x):
        from bwref._namespaces.torch import TorchNamespace

        return TorchNamespace(x.device)
    return Namespace(array_api_compat.array_namespace(x), array_api_compat.device(x))
