"""PyTorch's batch norms and ours, as the tools see them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._arrays.torch_private import BatchNorm, is_narrow
from bwref._batch import step
from bwref._matrices.moments import Moments
from bwref._tools.views import Kind, NormVariables, NormView, Values
from bwref.torch._base import RunningNorm
from bwref.torch._calls import Attributes, Batch, settings_of, wide
from bwref.torch._family import SwitchableWhitening
from bwref.torch._module import BatchWhitening

_PLAIN_FORWARDS = (
    BatchNorm.forward,
    nn.SyncBatchNorm.forward,
    BatchWhitening.forward,
    SwitchableWhitening.forward,
)
_FORWARDS_WITH_ACTIVATION = {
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


def has_own_forward(norm: nn.Module) -> bool:
    """Whether it may compute something that no tool knows of."""
    return "forward" in vars(norm) or not (
        type(norm).forward in _PLAIN_FORWARDS or steps_after(norm)
    )


def steps_after(norm: nn.Module) -> list[str]:
    """The names of the children that one of timm's norms runs after normalizing."""
    forward = type(norm).forward
    is_timms = (forward.__module__, forward.__qualname__) in _FORWARDS_WITH_ACTIVATION
    return [name for name in ("drop", "act") if is_timms and hasattr(norm, name)]


def to_numpy(tensor: Tensor) -> Values:
    """The values, which may share the tensor's memory. Half precision becomes float32."""
    return np.asarray((tensor.float() if is_narrow(tensor) else tensor).numpy(force=True))


class TorchNorm(NormView):
    def __init__(self, norm: Any) -> None:
        kind: Kind
        if is_standard(norm):
            kind, second_moments, steering = "standard", norm.running_var, None
            self._attributes = Attributes(norm.num_features, norm.eps, method="bn")
        else:
            kind = "whitening" if isinstance(norm, BatchWhitening) else "switchable"
            (_, second_moments, steering, _), self._attributes = (
                norm._statistics(),
                norm._attributes(),
            )
        variables = NormVariables(
            norm.weight, norm.bias, norm.running_mean, second_moments, steering
        )
        super().__init__(norm, kind, settings_of(self._attributes), variables)

    def to_numpy(self, tensor: Tensor) -> Values:
        return to_numpy(tensor)

    def write(self, variable: Tensor, values: Values) -> None:
        with torch.no_grad():
            variable.copy_(torch.tensor(values, device="cpu"))

    def on_device(self, values: Values) -> tuple[Namespace, Array]:
        like = self.variables.second_moments
        tensor = torch.tensor(values, dtype=wide(like.dtype), device=like.device)
        return namespace_of(tensor), tensor

    def measure(self, inputs: Tensor, mask: Tensor | None) -> Moments:
        batch = Batch(self._attributes, inputs.detach(), mask, self.variables.mean)
        return Moments(*map(self.read, step.measure(batch.xp, batch.settings, batch.x, batch.mask)))

    def stored_variables(self) -> list[Tensor]:
        return list(self.layer.buffers(recurse=False))

    def store(self, moments: Moments, batches: int = 0, samples: float | None = None) -> None:
        if self.kind == "standard":  # PyTorch keeps the unbiased variance.
            correction = moments.count / max(moments.count - 1, 1)
            moments = moments._replace(covariance=moments.covariance * correction)
        super().store(moments, batches, samples)
        self.layer.num_batches_tracked.fill_(batches)
