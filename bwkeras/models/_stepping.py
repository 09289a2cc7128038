"""A training step with several updates, written once with assignments for every backend."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from bwkeras.models._parts import Tensor

_NAME = keras.backend.backend()
_native = importlib.import_module(_NAME)


def train_step(model: keras.Model, step: Callable[[Any], Any], *arguments: Any) -> Any:
    """``step(data)`` in the form that Keras asks of ``train_step``, which on JAX is pure."""
    if _NAME != "jax":
        return step(*arguments)
    state, data = arguments
    groups = (
        *(model.trainable_variables, model.non_trainable_variables),
        *(model.optimizer.variables, model.metrics_variables),
    )
    pairs = [pair for both in zip(groups, state, strict=True) for pair in zip(*both, strict=True)]
    with keras.StatelessScope(pairs):
        return step(data), tuple(map(_values, groups))


def replica() -> tuple[Any, int]:
    """The index of the replica that runs this step, and the number of them."""
    if _NAME == "tensorflow":
        context = _native.distribute.get_replica_context()
        return context.replica_id_in_sync_group, context.num_replicas_in_sync
    if _NAME == "torch" and _native.distributed.is_initialized():
        raise RuntimeError("A GAN does not train under torch.distributed. Use TensorFlow or JAX.")
    return 0, 1


def descend(
    model: keras.Model, optimizer: Any, weights: Sequence[Any], loss_of: Callable[[], Tensor]
) -> Tensor:
    """One update of ``weights``, which are a part of ``model``. Returns the loss before it."""
    if _NAME == "jax":
        return _descend_purely(model, optimizer, weights, loss_of)
    if _NAME == "tensorflow":
        with _native.GradientTape() as tape:
            loss = loss_of()
            scaled = optimizer.scale_loss(loss / replica()[1])  # Their gradients are summed.
        optimizer.apply(tape.gradient(scaled, weights), weights)
        return loss
    loss = loss_of()
    gradients = _native.autograd.grad(optimizer.scale_loss(loss), _values(weights))
    with _native.no_grad():
        optimizer.apply(list(gradients), weights)
    return loss.detach()


def _descend_purely(
    model: keras.Model, optimizer: Any, weights: Sequence[Any], loss_of: Callable[[], Tensor]
) -> Tensor:
    known = [(variable, variable.value) for variable in (*model.variables, *optimizer.variables)]
    statistics = model.non_trainable_variables

    def run(values: list[Tensor]) -> tuple[Tensor, Any]:
        pairs = [*known, *zip(weights, values, strict=True)]
        with keras.StatelessScope(pairs, collect_losses=True):
            loss = loss_of()
            return optimizer.scale_loss(loss), (loss, _values(statistics))

    gradients, (loss, updated) = _native.grad(run, has_aux=True)(_values(weights))
    new, slots = optimizer.stateless_apply(
        _values(optimizer.variables), gradients, _values(weights)
    )
    variables = (*statistics, *weights, *optimizer.variables)
    for variable, value in zip(variables, (*updated, *new, *slots), strict=True):
        variable.assign(value)
    return loss


def _values(variables: Sequence[Any]) -> list[Tensor]:
    return [variable.value for variable in variables]


class Optimizers(keras.optimizers.Optimizer):
    """Built optimizers as the one that Keras saves, restores and carries through a JAX step."""

    def __init__(self, *members: Any) -> None:
        super().__init__(learning_rate=0.0)
        self.members = members
        self.built = True

    @property
    def variables(self) -> list[Any]:
        return [variable for member in self.members for variable in member.variables]

    @property
    def iterations(self) -> Any:
        return self.members[0].iterations

    @property
    def learning_rate(self) -> Any:
        return self.members[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        for member in self.members:
            member.learning_rate = value
