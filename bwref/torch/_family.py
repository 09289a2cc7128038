"""The modules that whiten each example by a matrix of its own."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bwref._arrays.checks import check_count, check_number
from bwref._arrays.namespaces import namespace_of
from bwref._arrays.replicas import Replicas, torch_replicas
from bwref._batch.running import MovingAverage, state_from
from bwref._batch.settings import few_samples_for_layer
from bwref._matrices.methods import canonical_name
from bwref._naming import published_as
from bwref._variants import group, instance, switchable
from bwref.torch._base import RunningNorm, WhiteningModule
from bwref.torch._calls import Attributes, Batch, checked, cumulative_momentum, settings_of, wide


class PerExampleWhitening(WhiteningModule):
    """What the family shares: settings, a scale and a shift."""

    def __init__(
        self,
        num_features: int,
        eps: float | None,
        method: str | None,
        affine: bool,
        device: Any,
        dtype: Any,
        **others: Any,
    ) -> None:
        super().__init__(method, eps)
        self.num_features = features = check_count("num_features", num_features, 1)
        self.affine, self._warned = bool(affine), False
        self.__dict__.update(others)
        settings = checked(self._attributes())
        # Keep the checked values. `Settings` holds 1 minus the momentum, and no shrinkage of None.
        for name in others.keys() - {"momentum", "shrinkage"}:
            setattr(self, name, getattr(settings, name))
        for name in ("weight", "bias"):
            values = torch.empty(features, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if affine else None)

    def _attributes(self) -> Attributes:
        # What a member of the family lacks, such as a momentum, keeps its default.
        return Attributes(**{x: getattr(self, x) for x in Attributes._fields if hasattr(self, x)})

    def _warn_once(self, warning: Callable[..., str | None], *arguments: Any) -> None:
        """Say what ``warning(settings, *arguments)`` has to say, unless this module has warned."""
        if self._warned or torch.compiler.is_compiling():
            return
        if message := warning(settings_of(self._attributes()), *arguments):
            self._warned = True
            warnings.warn(message, stacklevel=2)

    def extra_repr(self) -> str:
        names = ("groups", *Attributes._fields[1:], "statistics", "affine", "track_running_stats")
        shown = [f"{name}={getattr(self, name)!r}" for name in names if hasattr(self, name)]
        return ", ".join([str(self.num_features), *shown])


@published_as("bwref.torch.per_example")
class InstanceWhitening(PerExampleWhitening):
    """`bwref.instance_whiten`, which whitens each example by itself, with a scale and a shift.

    It is the same in training and in ``eval()``. The arguments, and the call's, are as for
    `BatchWhitening`.

    Example:
        >>> import torch
        >>> InstanceWhitening(32)(torch.randn(2, 32, 8, 8)).shape
        torch.Size([2, 32, 8, 8])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        axis: int = 1,
        method: str | None = None,
        group_size: int | None = 16,
        iterations: int = 5,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        others = {"axis": axis, "group_size": group_size, "iterations": iterations}
        super().__init__(num_features, eps, method, affine, device, dtype, **others)
        self._add_method_buffer(device)
        self.reset_parameters()

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Whiten ``input``."""
        if isinstance(input, torch.fx.Proxy):
            return self._as_leaf(input, mask)
        y = _whiten_each(tuple(self._attributes()), None, input, mask, self.weight, self.bias)
        self._warn_once(instance.warning, input.shape)
        return y


@published_as("bwref.torch.per_example")
class GroupWhitening(PerExampleWhitening):
    """``GroupNorm`` that also decorrelates the groups, as `bwref.group_whiten`.

    It does not depend on the batch. ``groups`` **counts** the groups, and whitening acts
    **between** them. Unlike in ``GroupNorm``, the features come first. A group norm depends on
    the features' units, and so does this: its method is ``"itn"``. The rest is as for
    `InstanceWhitening`.

    Example:
        >>> import torch
        >>> GroupWhitening(32, groups=8)(torch.randn(2, 32, 8, 8)).shape
        torch.Size([2, 32, 8, 8])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        groups: int = 32,
        axis: int = 1,
        method: str = "itn",
        iterations: int = 5,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        others = {"axis": axis, "iterations": iterations}
        super().__init__(num_features, eps, canonical_name(method), affine, device, dtype, **others)
        self._add_method_buffer(device)
        self.groups = group.checked_count(groups, self.num_features)
        self.reset_parameters()

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Whiten ``input``."""
        if isinstance(input, torch.fx.Proxy):
            return self._as_leaf(input, mask)
        y = _whiten_each(
            tuple(self._attributes()), self.groups, input, mask, self.weight, self.bias
        )
        self._warn_once(group.warning, self.groups, input.shape)
        return y


@published_as("bwref.torch.per_example")
class SwitchableWhitening(PerExampleWhitening, RunningNorm):
    """Whitens each example by a learned mixture of the batch's statistics and its own.

    The means are mixed by the softmax of ``mean_logits``, and the covariances by that of
    ``covariance_logits``. After ``eval()``, running averages stand in for the batch's. Arguments
    that are not listed, and the call's, are as for `BatchWhitening`.

    Each covariance stays centred on its own mean, only the batch's is shrunk, and the running
    covariance holds no ridge. ``synchronized=True`` breaks a compiled graph. The authors' layer has
    ``momentum=0.01``, no shrinkage and ``initial_variance=0``, and their ``sw_type=3`` adds
    ``"layer"``.

    Args:
        statistics: What is mixed: ``"batch"``, and any of ``"instance"`` and ``"layer"``. The last
            is one mean and one variance over all of an example's values.
        tied: Whether the covariances go by ``mean_logits`` too.
        initial_variance: The diagonal that the running covariance starts with.

    Example:
        >>> SwitchableWhitening(32, statistics=["batch", "instance", "layer"]).mean_logits.shape
        torch.Size([3])
    """

    track_running_stats = True  # The pickles of version 0.1 lack this attribute.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | str | None = "auto",
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        axis: int = 1,
        method: str | None = None,
        group_size: int | None = 16,
        shrinkage: float | str | None = None,
        iterations: int = 5,
        statistics: Sequence[str] = ("batch", "instance"),
        tied: bool = False,
        synchronized: bool = False,
        process_group: Any = None,
        initial_variance: float = 1.0,
    ) -> None:
        others = {"axis": axis, "group_size": group_size, "iterations": iterations}
        running = {"momentum": momentum, "shrinkage": shrinkage, "synchronized": synchronized}
        super().__init__(num_features, eps, method, affine, device, dtype, **others, **running)
        self.track_running_stats, self.process_group = bool(track_running_stats), process_group
        self.statistics, self.tied = switchable.checked_kinds(statistics), bool(tied)
        self.initial_variance = check_number("initial_variance", initial_variance)
        for name, wanted in (("mean_logits", True), ("covariance_logits", not tied)):
            values = torch.empty(len(self.statistics), device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if wanted else None)
        settings = settings_of(self._attributes())
        self._add_statistics(settings, device, wide(dtype or torch.get_default_dtype()))
        self._add_method_buffer(device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset the running statistics, and weigh all statistics alike."""
        for logits in (self.mean_logits, self.covariance_logits):
            if logits is not None:
                nn.init.ones_(logits)
        super().reset_parameters()

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Whiten ``input``, and in training move the running statistics."""
        if isinstance(input, torch.fx.Proxy):
            return self._as_leaf(input, mask)
        logits = (self.mean_logits, self.mean_logits if self.tied else self.covariance_logits)
        self._widen()
        tracks = self.track_running_stats or not self.training
        buffers: tuple[Any, ...] = self._statistics() if tracks else (None,) * 4
        own = (self.weight, self.bias, *logits, *buffers)
        by_batch = self.training or self.running_mean is None
        arguments = (tuple(self._attributes()), self.statistics, by_batch, input, mask, own)
        if self.synchronized and self.training:
            y, *new = self._whiten_synchronized(arguments)
        else:
            y, *new = _whiten_switchable(*arguments)
            if self.training:
                self._warn_once(few_samples_for_layer, input.shape)
        for buffer, value in zip([x for x in buffers if x is not None], new, strict=False):
            buffer.copy_(value.detach())
        return y

    @torch.compiler.disable
    def _whiten_synchronized(self, arguments: tuple[Any, ...]) -> Any:
        replicas = torch_replicas(namespace_of(self.mean_logits), self.process_group)
        return _whiten_switchable(*arguments, replicas)


@torch.compiler.allow_in_graph
def _whiten_each(
    attributes: tuple[Any, ...], groups: int | None, x: Tensor, mask: Any, weight: Any, bias: Any
) -> Tensor:
    """Group whitening with that many ``groups``, and without them instance whitening."""
    batch = Batch(Attributes(*attributes), x, mask, weight)
    arrays: tuple[Any, ...] = (batch.x, *batch.cast(weight, bias), batch.mask)
    if groups is None:
        return batch.result(instance.whiten(batch.xp, batch.settings, *arrays))
    return batch.result(group.whiten(batch.xp, batch.settings, int(groups), *arrays))


@torch.compiler.allow_in_graph
def _whiten_switchable(
    attributes: tuple[Any, ...],
    kinds: tuple[str, ...],
    by_batch: bool,
    x: Tensor,
    mask: Any,
    own: tuple[Any, ...],
    replicas: Replicas | None = None,
) -> tuple[Tensor, ...]:
    """The output, and the buffers' new values if there are any."""
    *floats, seen = own
    like = next(each for each in reversed(floats) if each is not None)
    batch = Batch(given := Attributes(*attributes), x, mask, like)
    *parameters, mean, matrix, steering = batch.cast(*floats)
    xp, settings, state = batch.xp, batch.settings, state_from(mean, matrix, steering)
    y, statistics = switchable.whiten(
        xp,
        settings,
        kinds,
        batch.x,
        switchable.Parameters(*parameters),
        None if by_batch else state,
        batch.mask,
        replicas,
    )
    if statistics is None or seen is None:
        return (batch.result(y),)
    momentum = cumulative_momentum(given, seen, batch.dtype)
    state, moved = MovingAverage(xp, settings).moved(state, statistics, momentum=momentum)
    return batch.result(y), *state, seen + xp.cast(moved, seen.dtype)
