"""Modules that whiten by a data set's statistics, and do not train."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bwref._arrays import torch_private
from bwref._arrays.checks import check_count, refuse
from bwref._arrays.namespaces import namespace_of
from bwref._fitted import maps
from bwref._fitted.axes import Layout
from bwref._fitted.patches import Pair, Patches, check_pair
from bwref._fitted.transform import check_transform
from bwref._naming import published_as
from bwref.torch._calls import wide


class _FittedModule(torch_private.Module):
    """A fixed map, whose buffers and arithmetic stay in float32 or wider."""

    def forward(self, input: Tensor) -> Tensor:
        """Whiten ``input``. A floating-point one keeps its dtype."""
        if isinstance(input, fx.Proxy):  # Stay one node, as the modules of torch.nn do.
            path = input.tracer.path_of_module(self)
            return input.tracer.create_proxy("call_module", path, (input,), {})
        if input.is_complex():
            raise refuse("input.dtype", input.dtype, "a real type")
        buffers = list(torch_private.buffers(self).values())
        own = wide(buffers[0].dtype)
        # Long integers, such as timestamps, have more digits than float32.
        is_long = input.dtype in (torch.int32, torch.int64)
        working = torch.float64 if is_long else torch.promote_types(input.dtype, own)
        x, *weights = (each.to(working) for each in (input, *buffers))
        y = self._map(x, weights)
        y = y.to(input.dtype if input.is_floating_point() else own)
        return y.contiguous() if input.is_contiguous() else y

    def _map(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def _before_loading(self, state: dict[str, Any], prefix: str, version: int | None) -> None:
        """The names and shapes of the buffers tell all that must match."""


@published_as("bwref.torch.fitted")
class Whitening(_FittedModule):
    """Applies a fitted transform inside a model: ``y = G (x − mean)``.

    The transform's numbers become buffers, which move and save with the model, and keep the
    low-rank form if the transform has it. They stay in float32 under ``.half()``, and so does the
    arithmetic, under autocast too. Gradients flow to the input.

    Args:
        transform: A `bwref.WhiteningTransform`, or a fitted ``Whitener``. Inputs have their
            features where its data had them, counted from the end. So for the channels of images,
            fit with ``axis=1``.
        device: That of the buffers.
        dtype: That of the buffers, which is at least float32.

    Example:
        >>> import bwref, torch
        >>> x = torch.randn(500, 2) @ torch.tensor([[2.0, 1.0], [0.0, 1.0]])
        >>> y = Whitening(bwref.fit_whitening(x))(x)
        >>> torch.allclose(y.T @ y / 500, torch.eye(2), atol=1e-5)
        True
    """

    def __init__(self, transform: Any, *, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        transform = check_transform(transform)
        self.method = transform.method
        # Plain tuples, so that a pickle names no private class.
        self._layouts = tuple(transform._layout), tuple(transform._whitened)
        mean, linear = transform._solution.mean, transform._solution.whitening
        dtype = wide(dtype or torch.get_default_dtype())
        # In two parts, a large mean keeps more digits.
        rounded = torch.tensor(mean, device="cpu", dtype=dtype).numpy()
        values = {"mean": rounded, "mean_remainder": mean - rounded, **linear._asdict()}
        for name, value in values.items():
            buffer = torch.tensor(value, device=device, dtype=dtype)
            self.register_buffer(name, buffer.contiguous())

    def _map(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        return _apply_transform(self._layouts, x, weights)

    def _white_rows(self, y: Any) -> tuple[Any, bool]:
        """What should be white in an output, given in NumPy, and whether it is centred."""
        return Layout(*self._layouts[1]).rows(namespace_of(y), y), bool(self.mean.any())

    def extra_repr(self) -> str:
        return f"method={self.method!r}, feature_shape={self._layouts[0][0]}"


@published_as("bwref.torch.fitted")
class PatchWhitening(_FittedModule):
    """A fixed first convolution, which decorrelates the patches of the adapted images.

    It takes (images, channels, height, width) or one image, and gives ``out_channels`` channels,
    one for each value in a patch. It does not train: call `adapt` or load a state before you use
    it. Its buffers and arithmetic stay in float32, as `Whitening`'s do. The output has the input's
    memory format.

    Args:
        in_channels: The number of channels in an image.
        kernel_size: The height and width of a patch, as one integer or a pair.
        stride: The step from one patch to the next, likewise.
        padding: As for ``Conv2d``: an integer, a pair, ``"valid"``, or with a stride of 1
            ``"same"``. It pads with each channel's mean.
        method: As for `bwref.fit_whitening`. The default ignores the channels' units.
            ``"pca-cor"`` gives one output for each principal component of the patches.
        shrinkage: The ridge, as a share of the mean variance. No gain exceeds standardizing's
            by more than ``1 / √shrinkage``, so noise, or a direction that the images lack, is
            hardly amplified. Near 0 the outputs are fully white, and far more fragile.
        device: That of the buffers.
        dtype: That of the buffers, which is at least float32.

    Example:
        >>> import torch
        >>> images = torch.rand(100, 3, 8, 8).cumsum(-1)
        >>> y = PatchWhitening(3, 2, shrinkage=1e-4).adapt(images)(images)
        >>> tuple(y.shape)
        (100, 12, 7, 7)
        >>> torch.allclose(y.transpose(0, 1).flatten(1).cov(), torch.eye(12), atol=0.05)
        True
    """

    padding: Pair | str = (0, 0)  # A module pickled by version 0.2 has none.

    def __init__(
        self,
        in_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        *,
        method: str = "zca-cor",
        shrinkage: float = 0.1,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.kernel_size = check_pair("kernel_size", kernel_size)
        self.stride = check_pair("stride", stride)
        self.padding = padding if isinstance(padding, str) else check_pair("padding", padding, 0)
        self.method, self.shrinkage = method, shrinkage
        patches = self._patches()
        self.padding, self.method = patches.padding, patches.method
        self.shrinkage = patches.shrinkage
        if self.padding == "same" and self.stride != (1, 1):
            raise refuse("padding", padding, "an integer or a pair with this stride, as for Conv2d")
        self.in_channels = check_count("in_channels", in_channels, 1)
        self.out_channels = patches.outputs(self.in_channels)
        dtype = wide(dtype or torch.get_default_dtype())
        for name, shape in patches.shapes(self.in_channels).items():
            # NaN marks a module without statistics, and travels with its state.
            self.register_buffer(name, torch.full(shape, torch.nan, device=device, dtype=dtype))
        self._is_adapted = False

    def adapt(self, data: Any) -> "PatchWhitening":
        """Fit to every patch of ``data``, in one pass and bounded memory, and return the module.

        If the data are refused, the module stays as it was.

        Args:
            data: Images as the module will get them: a tensor, an array or a memmap, or batches
                from a ``DataLoader`` or any iterable. Labels in a batch are ignored.
        """
        patches = self._patches()
        values = patches.values(patches.fit(data, self.in_channels))
        for buffer, value in zip(self.buffers(recurse=False), values, strict=True):
            buffer.copy_(torch.tensor(value, device="cpu"))
        self._is_adapted = True
        return self

    def _white_rows(self, y: Any) -> tuple[Any, bool]:
        return self._patches().inner_rows(y), True

    def _patches(self) -> Patches:
        geometry = self.kernel_size, self.stride, self.padding
        return Patches(*geometry, self.method, self.shrinkage, channels_first=True)

    def _map(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        # The flag spares the host from waiting for a GPU, and is all that an export can read.
        if not self._is_adapted:
            found = _has_statistics(self)
            if found is False or (found is None and torch.compiler.is_exporting()):
                raise RuntimeError(
                    "PatchWhitening has no statistics yet. Call `adapt(data)`, or load a state."
                )
            if found and not torch.compiler.is_compiling():
                self._is_adapted = True
        settings = (self.kernel_size, self.stride, self.padding, self.method, self.shrinkage)
        return _apply_patches(settings, x, weights)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        # An export lists the modules while their buffers still have values.
        if not (self._is_adapted or torch.compiler.is_dynamo_compiling()):
            self._is_adapted = bool(_has_statistics(self))
        return super().named_modules(*args, **kwargs)

    def _before_loading(self, state: dict[str, Any], prefix: str, version: int | None) -> None:
        self._is_adapted = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        sizes = {name: check_pair(name, state[name]) for name in ("kernel_size", "stride")}
        super().__setstate__(state | sizes)  # Version 0.2 had one integer for each.
        self._is_adapted = False

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding!r}, method={self.method!r}, shrinkage={self.shrinkage}"
        )


@torch.compiler.assume_constant_result
def _has_statistics(module: Any) -> bool | None:
    """None if the buffers have no values, as on the meta device or during an export."""
    center = module.center
    if center.is_meta or not torch_private.hold_their_values([center], center.device):
        return None
    return not any(map(math.isnan, center.tolist()))  # An export would trace an operation.


# Dynamo cannot follow the shared code, so it leaves the next two functions to AOTAutograd.


@torch.compiler.allow_in_graph
def _apply_transform(layouts: tuple[Any, ...], x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    given, result = (Layout(*layout) for layout in layouts)
    given.check("input", x.shape)
    mean, remainder, *parts = weights
    xp, linear = namespace_of(x), maps.from_arrays(parts)
    return given.map(xp, lambda rows: linear.apply(xp, rows - mean - remainder), x, result)


@torch.compiler.allow_in_graph
def _apply_patches(settings: tuple[Any, ...], x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    size, stride, padding, method, shrinkage = settings
    shrinkage = float(shrinkage)  # A compiler may have made a symbol of it.
    patches, xp = Patches(size, stride, padding, method, shrinkage, True), namespace_of(x)
    center, kernel, bias = weights
    y: Tensor
    if x.ndim == 4 and torch_private.convolves_exactly(x):  # The product takes twice as long.
        kernel = kernel.permute(3, 2, 0, 1).contiguous()
        y = torch.conv2d(patches.centered(xp, x, center), kernel, bias, patches.stride)
    else:
        y = patches.apply(xp, x, weights)
    has_channels_last = x.ndim == 4 and x.stride(1) == 1
    return y.contiguous(memory_format=torch.channels_last) if has_channels_last else y
