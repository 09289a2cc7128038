"""JAX."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import keras

from bwref.internal import Replicas


def tensor(value: Any, dtype: str) -> Any:
    value = value.value if isinstance(value, keras.Variable) else value
    return jnp.asarray(value, jax.dtypes.canonicalize_dtype(dtype))


def replicas(x: Any, synchronized: bool) -> Replicas | None:
    if synchronized and jax.sharding.get_abstract_mesh().manual_axes:
        warnings.warn(
            "`synchronized=True` has no effect inside `shard_map`: each shard is whitened by "
            "itself. Shard the batch under `jax.jit`, or use bwref.flax with `axis_name`.",
            stacklevel=1,
        )
    # Under keras.distribution an array is the global batch, and the compiler adds the exchanges.
    return None


def keeping_native_state(layers: Sequence[Any]) -> AbstractContextManager[None]:
    return nullcontext()


def seeded(seed: int) -> AbstractContextManager[None]:
    return nullcontext()


def train_step(model: keras.Model, step: Callable[[Any], Any], *arguments: Any) -> Any:
    state, data = arguments
    groups = (
        *(model.trainable_variables, model.non_trainable_variables),
        *(model.optimizer.variables, model.metrics_variables),
    )
    pairs = [pair for both in zip(groups, state, strict=True) for pair in zip(*both, strict=True)]
    with keras.StatelessScope(pairs):
        return step(data), tuple(map(_values, groups))


def replica_in_fit() -> tuple[Any, int]:
    return 0, 1


def descend(
    model: keras.Model, optimizer: Any, weights: Sequence[Any], loss_of: Callable[[], Any]
) -> Any:
    known = [(variable, variable.value) for variable in (*model.variables, *optimizer.variables)]
    statistics = model.non_trainable_variables

    def run(values: list[Any]) -> tuple[Any, Any]:
        pairs = [*known, *zip(weights, values, strict=True)]
        with keras.StatelessScope(pairs, collect_losses=True):
            loss = loss_of()
            return optimizer.scale_loss(loss), (loss, _values(statistics))

    gradients, (loss, updated) = jax.grad(run, has_aux=True)(_values(weights))
    new, slots = optimizer.stateless_apply(
        _values(optimizer.variables), gradients, _values(weights)
    )
    variables = (*statistics, *weights, *optimizer.variables)
    for variable, value in zip(variables, (*updated, *new, *slots), strict=True):
        variable.assign(value)
    return loss


def _values(variables: Sequence[Any]) -> list[Any]:
    return [variable.value for variable in variables]
