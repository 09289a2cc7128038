"""One call of the module as a pure function of tensors: dtypes and layouts around bwref's step."""

import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bwref._arrays.checks import check_axis, check_number, check_share, refuse
from bwref._arrays.namespaces import Namespace, namespace_of
from bwref._arrays.replicas import Replicas, linked_replicas
from bwref._arrays.torch_private import not_a_view, traceable_sum
from bwref._batch import step
from bwref._batch.running import RunningState, state_from
from bwref._batch.settings import DEFAULT_METHOD, Settings, few_samples_for_layer
from bwref._batch.step import plan_for


class Attributes(NamedTuple):
    """A module's attributes, unchecked: plain values, which ``torch.compile`` can pass on."""

    num_features: int
    eps: float
    momentum: float | str | None = None
    axis: int = 1
    method: str = DEFAULT_METHOD
    group_size: int | None = None
    iterations: int = 5
    estimate: str = "covariance"
    synchronized: bool = False
    shrinkage: float | str | None = 0


class Tensors(NamedTuple):
    """A module's parameters and buffers, any of which it may lack."""

    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None
    matrix: Tensor | None
    steering: Tensor | None
    seen: Tensor | None


def checked(attributes: Attributes) -> Settings:
    """The attributes as `Settings`, whose momentum is the weight on the old value."""
    given = attributes._asdict()
    eps, momentum, _ = (given.pop(name) for name in ("eps", "momentum", "num_features"))
    if momentum is not None:
        momentum = check_share("momentum", momentum, "a number from 0 to 1, 'auto' or None")
    epsilon = check_number("eps", eps)
    on_old = momentum if isinstance(momentum, str) else 1 - (momentum or 0)
    return Settings(epsilon=epsilon, momentum=on_old, **given)


_checked_once = lru_cache(256)(checked)


def settings_of(attributes: Attributes) -> Settings:
    # A compiler makes a symbol of a number that has changed between calls.
    plain = {torch.SymFloat: float, torch.SymInt: int}
    return _checked_once(
        Attributes._make([plain[type(x)](x) if type(x) in plain else x for x in attributes])
    )


def wide(dtype: torch.dtype) -> torch.dtype:
    """What statistics are measured and kept in: half precision is too coarse for that."""
    return torch.promote_types(dtype, torch.float32)


class Batch:
    """An input as the step takes it: with its features last if they lie so in memory."""

    def __init__(self, attributes: Attributes, x: Tensor, mask: Tensor | None, like: Any) -> None:
        self._dtype, self._axis = x.dtype, attributes.axis
        self.settings = settings_of(attributes)
        if not x.is_floating_point():
            raise refuse("input.dtype", x.dtype, "a real floating-point type")
        if check_axis(attributes.axis, x.shape) != attributes.num_features:
            allowed = (
                f"of length num_features={attributes.num_features} along axis {attributes.axis}"
            )
            raise refuse("input.shape", tuple(x.shape), allowed)
        self.dtype = wide(x.dtype if like is None else torch.promote_types(x.dtype, like.dtype))
        self.mask = None if mask is None else torch.as_tensor(mask, device=x.device).bool()
        self._moved = x.ndim > 2 and x.stride(attributes.axis) == 1 and x.stride(-1) > 1
        if self._moved:
            x, self.settings = (
                x.movedim(attributes.axis, -1),
                settings_of(attributes._replace(axis=-1)),
            )
        self.x = x if wide(x.dtype) == self.dtype else x.to(self.dtype)
        self.xp: Namespace = namespace_of(x)

    def cast(self, *tensors: Tensor | None) -> list[Any]:
        dtype = self.dtype  # Even a `to` that does nothing takes as long as a small operation.
        return [x if x is None or x.dtype == dtype else x.to(dtype) for x in tensors]

    def result(self, y: Any) -> Tensor:
        """The step's output in the input's dtype and memory format."""
        y = (y if y.dtype == self._dtype else y.to(self._dtype)).contiguous()
        if self._moved:
            y = y.movedim(-1, self._axis)
            # PyTorch has no channels-last format for sequences, where `view` expects the plain one.
            y = y if y.ndim > 3 else y.contiguous()
        return not_a_view(y)


def train(
    attributes: Attributes, x: Tensor, mask: Tensor | None, own: Tensors, replicas: Replicas | None
) -> tuple[Tensor, ...]:
    """The output by the batch's statistics, and then the buffers' new values if there are any."""
    batch = Batch(attributes, x, mask, own.mean)
    weight, bias, *statistics = batch.cast(*own[:-1])
    state = None if own.seen is None else state_from(*statistics)
    arrays = (step.widened_for_kernels(batch.xp, batch.settings, batch.x), weight, bias, batch.mask)
    plan = plan_for(batch.xp, batch.settings, *arrays, state, own_gradient=True)
    if state is None or own.seen is None:
        return (batch.result(plan.train(*arrays, replicas)[0]),)
    # Unlike in Keras, a process that is not synchronized gets no `replicas`, and averages alone.
    momentum = cumulative_momentum(attributes, own.seen, batch.dtype)
    y, state, moved = plan.train_and_average(*arrays, state, replicas, momentum)
    return batch.result(y), *state, own.seen + batch.xp.cast(moved, own.seen.dtype)


def cumulative_momentum(attributes: Attributes, seen: Tensor, dtype: torch.dtype) -> Tensor | None:
    """What weighs all batches alike after ``seen`` of them, if the module has no momentum."""
    return seen.to(dtype) / (seen + 1) if attributes.momentum is None else None


def infer(
    attributes: Attributes, x: Tensor, mask: Tensor | None, own: Tensors, whitening: Tensor | None
) -> Tensor:
    """The output by the running statistics. Pass ``whitening`` if their G is at hand already."""
    batch = Batch(attributes, x, mask, own.mean)
    weight, bias, mean, matrix, whitening = batch.cast(*own[:4], whitening)
    state = RunningState(mean, matrix)
    y = step.infer(batch.xp, batch.settings, batch.x, weight, bias, state, batch.mask, whitening)
    return batch.result(y)


def warn_if_few_samples(attributes: Attributes, x: Tensor, replicas: Replicas | None) -> bool:
    if message := few_samples_for_layer(settings_of(attributes), x.shape, replicas):
        warnings.warn(message, stacklevel=2)
    return bool(message)


# Dynamo, the first stage of `torch.compile`, cannot trace the step, so it is told to treat these
# two functions as opaque. AOTAutograd, the next stage, then records their operations as they run.


@torch.compiler.allow_in_graph
def compiled_train(
    attributes: tuple[Any, ...],
    x: Tensor,
    mask: Tensor | None,
    own: tuple[Any, ...],
    group: tuple[str, int] | None,
) -> tuple[Tensor, ...]:
    """`train` in a graph. ``group`` is the name and the size of a process group."""
    replicas = None
    if group:
        name, count = group
        replicas = linked_replicas(namespace_of(x), count, lambda x: traceable_sum(x, name))
    warn_if_few_samples(Attributes(*attributes), x, replicas)
    return train(Attributes(*attributes), x, mask, Tensors(*own), replicas)


@torch.compiler.allow_in_graph
def compiled_infer(
    attributes: tuple[Any, ...], x: Tensor, mask: Tensor | None, own: tuple[Any, ...]
) -> Tensor:
    return infer(Attributes(*attributes), x, mask, Tensors(*own), None)
