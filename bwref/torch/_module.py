"""The BatchWhitening module: parameters and buffers around bwref's step."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed, nn

from bwref._arrays.checks import check_choice, check_count
from bwref._arrays.namespaces import namespace_of
from bwref._arrays.replicas import torch_replicas
from bwref._batch.recovery import RECOVERIES, weight_shape
from bwref._batch.running import RememberedWhitening, RunningState, estimated_whitening
from bwref._batch.settings import DEFAULT_GROUP_SIZE
from bwref._naming import published_as
from bwref.torch import _calls, _onnx
from bwref.torch._base import RunningNorm
from bwref.torch._calls import Attributes, Tensors, settings_of, wide

# Outside the modules, so that no copy or pickle holds them.
_REMEMBERED: WeakKeyDictionary[nn.Module, RememberedWhitening] = WeakKeyDictionary()


@published_as("bwref.torch.batch_whitening")
class BatchWhitening(RunningNorm):
    """Centres and decorrelates its input, in place of ``BatchNorm1d``, ``2d`` or ``3d``.

    In training, each group of features is whitened by the batch's own statistics:
    ``y = W G (x − mean) + bias``, where G is the method's whitening matrix of the group's
    covariance. After ``eval()``, running averages stand in.

    Args:
        num_features: The length of the feature axis.
        eps: The ridge on the covariance's diagonal. It is raised where rounding would swamp it.
            None means a batch norm's 1e-5 for the ``"-cor"`` methods, and 1e-3 for the others.
        momentum: The weight on the **new** value in the running averages, as in PyTorch. With
            ``"auto"`` it is 0.01 to 0.1 while the batches differ only by chance, and rises as far
            as 1 while they drift, so that the averages keep up. None weighs all batches alike.
        affine: Whether to learn ``weight``, which is W above, and ``bias``.
        track_running_stats: If false, there are no running averages, and ``eval()`` changes
            nothing.
        device: Of the parameters and buffers.
        dtype: Of the parameters. The running statistics are never narrower than float32.
        axis: The feature axis. Every position on the other axes is a sample.
        method: As for `bwref.whiten`. None means ``"itn-cor"``, whose output does not depend on
            the features' units.
        group_size: Consecutive features whitened together; the last group may be smaller. None
            means one group. Groups of 16 can save time on a CPU.
        shrinkage: How far the batch's correlations are drawn towards zero, as for `bwref.whiten`.
            ``"auto"`` goes by the number of samples, so that with few the module turns into batch
            norm. None means ``"auto"`` for ``"itn-cor"``, and 0 for every other method.
        iterations: ItN's number of Newton steps.
        estimate: What is averaged: ``"covariance"`` or ``"whitening"``. It names the buffer,
            ``running_covariance`` or ``running_whitening``.
        recovery: ``"scale_shift"`` makes ``weight`` one scale per feature. ``"group_coloring"``
            makes it a matrix for each group, of shape (groups, g, g), and ``"coloring"`` one d × d
            matrix across all groups.
        synchronized: Whether to train by the statistics of all processes' batches together.
        process_group: Those processes; by default all.
        bias: Whether ``affine`` includes the bias.

    Call arguments:
        input: A tensor of rank 2 or more. The output has its shape, dtype and memory format.
        mask: Marks the samples to keep. It has the shape of ``input`` without the feature axis, or
            the first axes of that. Masked positions come out as ``bias``.

    Buffers:
        ``running_mean`` has shape (d,), and the running matrices (groups, g, g), as in
        `bwref.RunningState`. ``num_batches_tracked`` does not count an empty or non-finite batch,
        which changes no statistic. With any shrinkage or ``momentum="auto"``,
        ``running_steering`` remembers the recent batches. It starts afresh if a checkpoint lacks
        it. The name of a last buffer, such as ``method_itn_cor``, records the method, and its value
        the iterations. A checkpoint of other settings is refused, even with ``strict=False``. A
        coloring's ``weight`` holds matrices, so reset it with ``reset_parameters()``, and do not
        fill it with ones as for a batch norm.

    Inference:
        G is kept until the statistics change. Checking for that makes the host wait for a GPU, so
        there it is kept only while gradients are off. For serving, use `freeze`.

    Export:
        ``torch.onnx.export(module, ...)`` writes G as a constant, since ONNX cannot decompose a
        matrix. To convert an ``ExportedProgram`` of ZCA, PCA or Cholesky instead, `freeze` the
        module first.

    Example:
        >>> import torch
        >>> x = torch.randn(500, 2) @ torch.tensor([[2.0, 1.0], [0.0, 1.0]])
        >>> y = BatchWhitening(2, method="zca")(x)
        >>> torch.allclose(y.T @ y / 500, torch.eye(2), atol=1e-2)
        True
    """

    def __init__(
        self,
        num_features: int,
        eps: float | None = None,
        momentum: float | str | None = "auto",
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        axis: int = 1,
        method: str | None = None,
        group_size: int | None = DEFAULT_GROUP_SIZE,
        shrinkage: float | str | None = None,
        iterations: int = 5,
        estimate: str = "covariance",
        recovery: str = "scale_shift",
        synchronized: bool = False,
        process_group: Any = None,
        bias: bool = True,
    ) -> None:
        super().__init__(method, eps)
        self.num_features = features = check_count("num_features", num_features, 1)
        given = (momentum, axis, self.method, group_size, iterations, estimate, synchronized)
        settings = _calls.checked(Attributes(features, self.eps, *given, shrinkage))
        self.momentum = momentum if isinstance(momentum, str | None) else float(momentum)
        self.shrinkage = None if shrinkage is None else settings.shrinkage
        self.affine, self.track_running_stats = bool(affine), bool(track_running_stats)
        self.axis, self.estimate = settings.axis, settings.estimate
        self.group_size, self.iterations = settings.group_size, settings.iterations
        self.recovery = check_choice("recovery", recovery, RECOVERIES)
        self.synchronized, self.process_group = settings.synchronized, process_group
        self._warned = False
        # The ranks of the inputs so far. `freeze` needs no data to choose a layer by them.
        self._ranks: frozenset[int] = frozenset()

        dtype, groups = dtype or torch.get_default_dtype(), settings.groups_of(features)
        shapes = {
            "weight": weight_shape(recovery, groups) if affine else None,
            "bias": (features,) if affine and bias else None,
        }
        for name, shape in shapes.items():
            values = torch.empty(shape, device=device, dtype=dtype) if shape else None
            self.register_parameter(name, None if values is None else nn.Parameter(values))
        self._add_statistics(settings, device, wide(dtype))
        self._add_method_buffer(device)
        self.reset_parameters()

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Whiten ``input``, and in training move the running statistics."""
        if isinstance(input, torch.fx.Proxy):
            return self._as_leaf(input, mask)
        self._widen()
        attributes, own = self._attributes(), self._tensors()
        traced = torch.compiler.is_dynamo_compiling()
        if not (torch.compiler.is_compiling() or input.ndim in self._ranks):
            self._ranks |= {input.ndim}
        if not self.training and own.mean is not None:
            if traced:
                return _calls.compiled_infer(tuple(attributes), input, mask, tuple(own))
            return _calls.infer(attributes, input, mask, own, self._whitening_for_inference())

        if not self.track_running_stats:
            own = Tensors(own.weight, own.bias, None, None, None, None)
        synchronized = self.synchronized and self.training
        if traced:
            group = self._named_group() if synchronized else None
            y, *new = _calls.compiled_train(tuple(attributes), input, mask, tuple(own), group)
        else:
            replicas = (
                torch_replicas(namespace_of(input), self.process_group) if synchronized else None
            )
            y, *new = _calls.train(attributes, input, mask, own, replicas)
            if not self._warned and _calls.warn_if_few_samples(attributes, input, replicas):
                self._warned = True
        for buffer, value in zip([x for x in own[2:] if x is not None], new, strict=True):
            buffer.copy_(value.detach())
        return y

    def whitening_matrix(self) -> Tensor:
        """The G that inference goes by, for each group: shape (groups, g, g).

        A smaller last group is padded as the identity is. The learned scale is no part of it.
        """
        if self.running_mean is None:
            raise ValueError("With `track_running_stats=False`, each batch has a G of its own")
        whitening: Tensor = self._whitening()
        return whitening

    def _attributes(self) -> Attributes:
        # Read afresh, so that setting `module.momentum` works as it does on a batch norm.
        return Attributes(*[getattr(self, name) for name in Attributes._fields])

    def _tensors(self) -> Tensors:
        return Tensors(self.weight, self.bias, *self._statistics())

    def _whitening_for_inference(self) -> Any:
        if (constant := _onnx.constant(self)) is not None:
            return constant
        if torch.is_grad_enabled() and namespace_of(self.running_mean).accelerated:
            # Recognizing the statistics waits for the device, which a training step must not.
            return self._whitening()
        return self._whitening(_REMEMBERED.setdefault(self, RememberedWhitening()))

    def _whitening(self, derive: Callable[..., Any] = estimated_whitening) -> Any:
        """The G of the running statistics."""
        mean, matrix, *_ = self._statistics()
        state = RunningState(mean, matrix.to(wide(matrix.dtype)))
        return derive(namespace_of(matrix), settings_of(self._attributes()), state)

    def _named_group(self) -> tuple[str, int] | None:
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        group = distributed.group.WORLD if self.process_group is None else self.process_group
        return group.group_name, distributed.get_world_size(group)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        _onnx.prepare(self, self._whitening)
        return super().named_modules(*args, **kwargs)

    def extra_repr(self) -> str:
        names = (*Attributes._fields[1:], "affine", "recovery", "track_running_stats")
        return ", ".join([str(self.num_features), *(f"{x}={getattr(self, x)!r}" for x in names)])
