"""Array namespaces. A framework's is imported only when one of its arrays arrives."""

from typing import Any

import array_api_compat

from bwref._arrays.namespaces.default import DefaultNamespace
from bwref._arrays.namespaces.protocols import Arithmetic, Array, FullNamespace, Namespace

__all__ = ["Arithmetic", "Array", "DefaultNamespace", "FullNamespace", "Namespace", "namespace_of"]


def namespace_of(x: Any) -> FullNamespace:
    if array_api_compat.is_jax_array(x):
        from bwref._arrays.namespaces.jax import JaxNamespace

        return JaxNamespace()
    if array_api_compat.is_torch_array(x):
        from bwref._arrays.namespaces.torch import TorchNamespace

        return TorchNamespace(x.device)
    return DefaultNamespace(array_api_compat.array_namespace(x), array_api_compat.device(x))
