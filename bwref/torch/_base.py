"""What all our modules share: a method and its record, and statistics that stay precise."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bwref._arrays import torch_private
from bwref._arrays.checks import check_number
from bwref._arrays.namespaces.base import is_dtensor
from bwref._batch.settings import DEFAULT_METHOD, Settings, default_epsilon
from bwref._batch.steering import Steering, steering_shape
from bwref._matrices.methods import canonical_name
from bwref.torch import _record
from bwref.torch._calls import wide


class _Connection(NamedTuple):
    """A process group, which cannot be copied, so that a module's copies share it."""

    group: Any

    def __deepcopy__(self, memo: Any) -> "_Connection":
        return self


class WhiteningModule(torch_private.Module):
    """The base of all our modules: a leaf for ``torch.fx``, whose state names its method."""

    def __init__(self, method: str | None, eps: float | None) -> None:
        nn.Module.__init__(self)  # Not a batch norm's, which would add its own buffers.
        self._method = canonical_name(DEFAULT_METHOD if method is None else method)
        self.eps = eps

    @property
    def method(self) -> str:
        """The method that runs, which the state records."""
        return self._method

    @method.setter
    def method(self, method: str) -> None:
        buffers, method = torch_private.buffers(self), canonical_name(method)
        buffers[_record.name(method)] = buffers.pop(_record.name(self._method))
        self._method = method

    @property
    def eps(self) -> float:
        """The ridge that is added. One left to the default follows the method."""
        return default_epsilon(self._method) if self._eps is None else self._eps

    @eps.setter
    def eps(self, eps: float | None) -> None:
        self._eps = None if eps is None else check_number("eps", eps)

    def _add_method_buffer(self, device: Any) -> None:
        """Add the buffer that records the settings. It comes last, after those of a batch norm."""
        self.register_buffer(_record.name(self._method), torch.empty((), device=device))
        self._record_iterations()

    def _record_iterations(self) -> None:
        if (record := getattr(self, _record.name(self._method), None)) is not None:
            record.fill_(self.iterations)

    def _before_loading(self, state: dict[str, Any], prefix: str, version: int | None) -> None:
        _record.check_state(self, state, prefix, version)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("method_") and name == _record.name(self._method):
            _record.check_assigned(self, value)
        super().__setattr__(name, value)
        if name == "iterations":
            self._record_iterations()

    # Not `__deepcopy__`: a wrapper that forwards attributes would hand that out as its own.
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if state.get("process_group") is not None:
            state["process_group"] = _Connection(state["process_group"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state.get("process_group"), _Connection):
            self.process_group = state["process_group"].group
        if "method" in state:  # as version 0.1 pickled it
            self._method, self._eps = self.__dict__.pop("method"), self.__dict__.pop("eps")
            self._add_method_buffer(next(iter(self.state_dict().values()), torch.empty(0)).device)

    def reset_parameters(self) -> None:
        """Make the scale, or the coloring, and the shift the identity."""
        self._record_iterations()
        if self.weight is not None and self.weight.ndim > 1:
            fill_with_identity(self.weight)
        elif self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _as_leaf(self, input: Any, mask: Any) -> Any:
        """Stay one node of a ``torch.fx`` graph, as the modules of ``torch.nn`` do."""
        if torch_private.has_hooks(self, backward=False):
            raise RuntimeError("torch.fx would run this module's hooks twice. Make it a leaf.")
        path, arguments = input.tracer.path_of_module(self), {} if mask is None else {"mask": mask}
        return input.tracer.create_proxy("call_module", path, (input,), arguments)


@torch.no_grad()
def fill_with_identity(matrices: Tensor, diagonal: float = 1) -> None:
    """``nn.init.eye_`` for a stack of matrices, or for one whose rows lie in several processes."""
    identity = diagonal * torch.eye(
        matrices.shape[-1], dtype=matrices.dtype, device=matrices.device
    )
    if is_dtensor(matrices):
        from torch.distributed.tensor import distribute_tensor

        layout = (matrices.device_mesh, matrices.placements)
        whole = identity.expand(matrices.shape).contiguous()
        identity = distribute_tensor(whole, *layout, src_data_rank=None)
    # Hugging Face resets every module after loading, and makes `nn.init` spare what it has loaded.
    nn.init.constant_(matrices, torch.nan)
    matrices.copy_(torch.where(matrices.isnan(), identity, matrices))


_NO_VARIANCES = (
    "{} has no `running_var`: a tool that takes it for a plain batch norm would drop the "
    "whitening. In place of `convert_sync_batchnorm`, build it with `synchronized=True`, or call "
    "that before `bwref.torch.convert`. To merge it into a layer, use `bwref.torch.freeze`, and "
    "to measure its statistics anew, `bwref.torch.recalibrate`."
)
# Outside the modules, so that no copy or pickle holds them.
_WIDE_VALUES: WeakKeyDictionary[nn.Module, list[tuple[Tensor, Tensor]]] = WeakKeyDictionary()


class RunningNorm(WhiteningModule, torch_private.BatchNorm):
    """A norm with running statistics, which stay in float32 or wider.

    It is one of PyTorch's batch norms, so that the tools which reset or freeze those find it. The
    tools which replace or merge them all read ``running_var``, and are refused there.
    """

    shrinkage: float | str | None = 0  # A module pickled by version 0.1 or 0.2 has none.

    def _add_statistics(self, settings: Settings, device: Any, dtype: torch.dtype) -> None:
        features = self.num_features
        buffers = {
            "running_mean": ((features,), dtype),
            self._matrix_name: (settings.groups_of(features).shape, dtype),
            "num_batches_tracked": ((), torch.long),
        }
        if settings.needs_steering:
            buffers[_record.STEERING] = (steering_shape(features), dtype)
        for name, (shape, kind) in buffers.items():
            values = torch.empty(shape, device=device, dtype=kind)
            self.register_buffer(name, values if self.track_running_stats else None)

    @property
    def _matrix_name(self) -> str:
        return f"running_{vars(self).get('estimate', 'covariance')}"

    def _statistics(self) -> tuple[Any, Any, Any, Any]:
        """The mean, the matrices, the steering and the count, any of which may be None."""
        mean, matrix = self.running_mean, getattr(self, self._matrix_name)
        return mean, matrix, getattr(self, _record.STEERING, None), self.num_batches_tracked

    def reset_running_stats(self) -> None:
        """Start again from a zero mean and no correlations. The usual batch size is kept."""
        self._reset_averages()
        if (steering := self._statistics()[2]) is not None:
            steering[: Steering._fields.index("last_samples")] = 0

    def reset_parameters(self) -> None:
        """Reset the running statistics, and make the recovery the identity."""
        self._reset_averages()
        if (steering := self._statistics()[2]) is not None:
            nn.init.zeros_(steering)
        super().reset_parameters()

    def _reset_averages(self) -> None:
        mean, matrix, _, seen = self._statistics()
        if mean is not None:
            nn.init.zeros_(mean)
            fill_with_identity(matrix, getattr(self, "initial_variance", 1))
            nn.init.zeros_(seen)

    def __getattr__(self, name: str) -> Any:
        if name == "running_var":
            raise AttributeError(_NO_VARIANCES.format(type(self).__name__))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "running_var":
            if value is not None:
                raise AttributeError(_NO_VARIANCES.format(type(self).__name__))
            name = self._matrix_name  # This is how tools remove a batch norm's statistics.
            if hasattr(self, _record.STEERING):
                super().__setattr__(_record.STEERING, None)
        super().__setattr__(name, value)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # Mixed precision in FSDP and DDP lists the buffers, which comes through here, and then
        # swaps each one's `data` for half precision. Hold on to the values for `_widen`.
        if not torch.compiler.is_compiling():
            self._widen()
            _WIDE_VALUES[self] = [
                (x, x.detach()) for x in self._statistics()[:3] if type(x) is Tensor
            ]
        return super().named_modules(*args, **kwargs)

    def _widen(self) -> None:
        """Undo a cast to half precision, which is too coarse to keep a covariance definite."""
        if self.running_mean is None or not torch_private.is_narrow(self.running_mean):
            return
        for buffer, before in _WIDE_VALUES.get(self, ()):
            if torch_private.is_narrow(buffer):
                before = before.to(buffer.device, wide(before.dtype))
                # What has been written since is newer than the values from before the cast.
                buffer.data = torch.where(before.to(buffer.dtype) == buffer, before, buffer)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._widen()
        return super().state_dict(*args, **kwargs)

    def _before_loading(self, state: dict[str, Any], prefix: str, version: int | None) -> None:
        self._widen()
        super()._before_loading(state, prefix, version)
        # The steering has no part in a prediction, so a state loads with or without it.
        steering, key = self._statistics()[2], prefix + _record.STEERING
        if steering is None:
            state.pop(key, None)
        elif key in state and torch_private.is_narrow(state[key]):
            state[key] = state[key].nan_to_num()  # A number of samples can overflow float16.
        elif key not in state and (mean := state.get(f"{prefix}running_mean")) is not None:
            state[key] = torch.zeros(steering.shape, dtype=steering.dtype, device=mean.device)
