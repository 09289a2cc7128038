"""One view of both kinds of norm. What it returns is in float64 and in main memory."""

from typing import Any

import torch
from torch import Tensor, nn

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import namespace_of
from bwref._arrays.torch_private import BatchNorm
from bwref._batch import step
from bwref._batch.running import estimated_whitening, state_of
from bwref._matrices.moments import Moments
from bwref.torch._base import RunningNorm
from bwref.torch._calls import Batch, Options, settings_of, wide
from bwref.torch._family import SwitchableWhitening
from bwref.torch._module import BatchWhitening

_PLAIN = (
    BatchNorm.forward,
    nn.SyncBatchNorm.forward,
    BatchWhitening.forward,
    SwitchableWhitening.forward,
)
_WITH_ACTIVATION = {
    ("timm.layers.norm_act", "BatchNormAct2d.forward"),
    ("timm.layers.norm_act", "SyncBatchNormAct.forward"),
}


def is_standard(module: nn.Module) -> bool:
    """Whether this is a batch norm that does not whiten."""
    return isinstance(module, BatchNorm) and not isinstance(module, RunningNorm)


def keeps_statistics(norm: Any, root: nn.Module) -> bool:
    """Whether its running statistics are set to stay as they are while ``root`` trains."""
    stopped = not norm.track_running_stats or (root.training and not norm.training)
    return norm.running_mean is not None and stopped


def steps_after(norm: nn.Module) -> list[str] | None:
    """The names of the children that its ``forward`` runs after the norm. None if unknown."""
    forward = type(norm).forward
    if forward in _PLAIN:
        return []
    known = (forward.__module__, forward.__qualname__) in _WITH_ACTIVATION
    return [name for name in ("drop", "act") if hasattr(norm, name)] if known else None


def values(x: Any) -> Tensor:
    return x.detach().cpu().double()


def options_of(norm: Any) -> Options:
    if isinstance(norm, BatchWhitening | SwitchableWhitening):
        return norm._options()
    return Options(norm.num_features, norm.eps, None, 1, "bn", 1, 1, "covariance", False)


def groups_of(norm: Any) -> Groups:
    return settings_of(options_of(norm)).groups_of(norm.num_features)


def recovery(norm: Any) -> tuple[Tensor, Tensor]:
    """The weight and the bias, which are ones and zeros for a norm that has none."""
    ones = torch.ones(norm.num_features, dtype=torch.float64, device="cpu")
    return (
        ones if norm.weight is None else values(norm.weight),
        0 * ones if norm.bias is None else values(norm.bias),
    )


def whitening(norm: BatchWhitening) -> Tensor:
    """Each group's G at inference, roundings included."""
    return values(norm._whitening(estimated_whitening))


def measure(norm: Any, x: Tensor, mask: Tensor | None = None) -> Moments:
    """A batch's moments, measured on its device, so that only the small matrices leave it."""
    batch = Batch(options_of(norm), x.detach(), mask, norm.running_mean)
    return Moments(*map(values, step.measure(batch.xp, batch.settings, batch.x, batch.mask)))


@torch.no_grad()
def store(norm: Any, moments: Moments, batches: int) -> None:
    """Set the running statistics to those of so many batches, which together have these moments."""
    norm.running_mean.copy_(moments.mean)
    norm.num_batches_tracked.fill_(batches)
    if isinstance(norm, SwitchableWhitening):
        norm.running_covariance.copy_(moments.covariance)
        return
    if not isinstance(norm, BatchWhitening):
        # A batch norm keeps the unbiased variance.
        count = float(moments.count)
        norm.running_var.copy_(moments.covariance[:, 0, 0] * count / max(count - 1, 1))
        return
    matrix = getattr(norm, f"running_{norm.estimate}")
    moments = moments._replace(covariance=moments.covariance.to(matrix.device, wide(matrix.dtype)))
    matrix.copy_(state_of(namespace_of(matrix), settings_of(options_of(norm)), moments).matrix)
