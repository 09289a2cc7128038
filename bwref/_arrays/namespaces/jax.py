"""The namespace for JAX arrays."""

import re
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.sharding import NamedSharding, PartitionSpec

from bwref._arrays.namespaces.base import Namespace, T, has_tf32, is_tiny, product_by_sum

Array = Any  # In here an array is the framework's own, with whatever else that offers.

_FINER_THAN_TF32 = re.compile(r"highest|float32|F32_.*|F64_.*|.*_X\d")
"""JAX's names for such precisions. One that ends in _X3, say, adds up three coarse products."""


class JaxNamespace(Namespace):
    engine = "xla"
    accelerated = True
    differentiates = True
    half_types = (jnp.float16, jnp.bfloat16)

    def __init__(self, *, exact: bool = False) -> None:
        # With no device given, constants follow the arrays that they meet.
        super().__init__(jnp)
        exact = exact or bool(
            _FINER_THAN_TF32.fullmatch(jax.config.jax_default_matmul_precision or "")
        )
        self.tf32 = not exact and jax.default_backend() == "gpu" and has_tf32(_capability())

    def without_tf32(self) -> "JaxNamespace":
        return JaxNamespace(exact=True)

    def run_step(
        self, function: Callable[..., tuple[Any, T]], x: Array, *others: Any
    ) -> tuple[Any, T]:
        sharding = jax.typeof(x).sharding
        if sharding.mesh.explicit_axes:
            auto_axes = getattr(jax.sharding, "auto_axes", None)
            if auto_axes is None:
                raise NotImplementedError("A mesh with explicit axes needs JAX 0.7 or later")
            # Explicit axes want each slice and product annotated. Leave that to the compiler.
            layouts = (sharding, NamedSharding(sharding.mesh, PartitionSpec()))
            axes = sharding.mesh.explicit_axes
            function = jax.jit(auto_axes(function, axes=axes, out_sharding=layouts))
        with jax.numpy_rank_promotion("allow"):
            return function(x, *others)

    def widen(self, x: Array) -> Array:
        return self.cast(x, jax.dtypes.canonicalize_dtype(jnp.float64))

    def is_concrete(self, x: Array) -> bool:
        return not isinstance(x, jax.core.Tracer)

    is_plain = is_concrete

    def equality_test(self, x: Array) -> Callable[[Array], bool]:
        return lambda other: other is x  # Arrays never change.

    def to_numpy(self, x: Array) -> Array:
        return jax.device_get(x)

    def _options(self, operand: Array) -> dict[str, Any]:
        if operand.dtype in self.half_types:
            return {"precision": "default", "preferred_element_type": jnp.float32}
        # Explicit, because a TPU's default is bfloat16, which the ridge does not cover.
        return {"precision": "tensorfloat32" if self.tf32 else "highest"}

    def product(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, **self._options(a))

    def gram(self, a: Array, b: Array) -> Array:
        return jnp.einsum("...mi,...mj->...ij", a, b, **self._options(a))

    def gram_of_rows(self, a: Array, b: Array) -> Array:
        return jnp.einsum("...is,...js->...ij", a, b, **self._options(a))

    def multi_dot(self, *matrices: Array) -> Array:
        if jax.default_backend() == "gpu" and is_tiny(matrices):
            return reduce(partial(product_by_sum, self), matrices)
        return reduce(partial(jnp.matmul, precision="highest"), matrices)

    def for_multi_dot(self, matrices: Array) -> Array:
        return matrices

    def run_compiled(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # Eagerly, JAX would compile each step by itself. Under `jit`, equal layers share one trace.
        traced = [isinstance(x, tuple) or getattr(x, "ndim", 0) for x in arguments]
        with jax.numpy_rank_promotion("allow"):
            return _jitted(function, tuple(i for i, x in enumerate(traced) if not x))(*arguments)

    def inverse_cholesky(self, matrices: Array) -> Array:
        identity = jnp.broadcast_to(self.identity(matrices.shape[-1], matrices), matrices.shape)
        return solve_triangular(jnp.linalg.cholesky(matrices), identity, lower=True)

    def is_definite(self, matrices: Array) -> Array:
        return jnp.linalg.cholesky(matrices)[..., -1, -1] > 0  # a failure is NaN

    def pull_back(self, function: Callable[[Array], Array], x: Array, upstream: Array) -> Array:
        return jax.vjp(function, x)[1](upstream)[0]

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def with_gradient(
        self,
        forward: Callable[[Any], Array],
        backward: Callable[[Array, Any], tuple[Array, ...]],
        primals: tuple[Array, ...],
        saved: Any,
    ) -> Array:
        if jax.sharding.get_abstract_mesh().manual_axes:
            # In `shard_map` each device has its own gradient, so the weights must vary as x does.
            nothing = jax.lax.stop_gradient(primals[0][:0]).sum()
            primals = tuple(primal + nothing.astype(primal.dtype) for primal in primals)

        def pull_back(saved: Any, upstream: Array) -> tuple[Any, None]:
            with jax.numpy_rank_promotion("allow"):
                return backward(upstream, saved), None

        function = jax.custom_vjp(lambda primals, saved: forward(saved))
        function.defvjp(
            lambda primals, saved: (function(primals, saved), saved),
            pull_back,
        )
        return function(primals, saved)


def _capability() -> str:
    return str(getattr(jax.devices()[0], "compute_capability", ""))


@cache
def _jitted(function: Callable[..., Any], static: tuple[int, ...]) -> Any:
    def program(*arguments: Any) -> Any:
        return function(JaxNamespace(), *arguments)

    return jax.jit(program, static_argnums=static)
