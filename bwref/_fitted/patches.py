"""Whitening the patches of images: the fit, and the convolution that applies it.

The convolution has as many outputs as a patch has values, so the patches side by side take no more
memory than its result. It is computed as their product with a matrix. Unlike the frameworks' own
convolutions, that keeps its precision on a GPU, where whitening would amplify TF32's rounding.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.checks import MAX_ENTRIES, check_choice, check_count, check_number, refuse
from bwref._arrays.inputs import as_array, require_finite, sliceable
from bwref._arrays.labels import as_batches, without_labels
from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._arrays.slices import slices
from bwref._fitted import sources
from bwref._fitted.options import Options
from bwref._fitted.transform import WhiteningTransform, from_summary

Pair = tuple[int, int]
"""A number for the height, and one for the width."""

_TOLERATES_TF32 = 0.01
"""From this shrinkage on, no gain exceeds 10, so the product may round as a convolution's does."""


def check_pair(name: str, value: Any, least: int = 1) -> Pair:
    """One integer for both sides, or one for each."""
    given = value if isinstance(value, list | tuple) else (value, value)
    if len(given) != 2:
        raise refuse(name, value, "an integer, or a pair of them for the height and the width")
    return check_count(name, given[0], least), check_count(name, given[1], least)


@dataclass(frozen=True)
class Patches:
    """The checked settings of ``y = convolution(x − center, kernel) + bias``.

    A patch's values are ordered by row, then column, then channel, wherever the channels lie.
    ``padding`` is "same", or the pixels to add on each side. They are zeros of ``x − center``:
    zeros of x could lie far from all that the fit has seen, and would be amplified.
    """

    size: Pair
    stride: Pair
    padding: Pair | str = (0, 0)
    method: str = "zca"
    shrinkage: float = 0.0
    channels_first: bool = False

    def __post_init__(self) -> None:
        padding = self.padding
        if not isinstance(padding, str):
            padding = check_pair("padding", padding, 0)
        elif check_choice("padding", padding, ("valid", "same")) == "valid":
            padding = (0, 0)
        checked = {
            "size": check_pair("kernel_size", self.size),
            "stride": check_pair("stride", self.stride),
            "padding": padding,
            "method": Options(self.method).method,
            "shrinkage": check_number("shrinkage", self.shrinkage, "a number from 0 to 1", 1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def outputs(self, channels: int) -> int:
        return math.prod(self.size) * channels

    def shapes(self, channels: int) -> dict[str, tuple[int, ...]]:
        """Those of the weights."""
        outputs = self.outputs(channels)
        if outputs**2 > MAX_ENTRIES:
            pixels = math.isqrt(MAX_ENTRIES) // channels
            allowed = f"at most {math.isqrt(pixels)} for {channels} channels, or {pixels:,} pixels"
            reason = f"so that the kernel fits in {MAX_ENTRIES:,} entries"
            raise refuse("kernel_size", self.size, f"{allowed}, {reason}")
        kernel = (*self.size, channels, outputs)
        return {"center": (channels,), "kernel": kernel, "bias": (outputs,)}

    def channels(self, name: str, shape: Sequence[Any], expected: int | None) -> int:
        """The number of channels in images of this shape, which must hold a patch once padded."""
        least = (1, 1)
        if not isinstance(self.padding, str):
            least = (self.size[0] - 2 * self.padding[0], self.size[1] - 2 * self.padding[1])
        if len(shape) == 4:
            _, *sides, found = self._to_last(shape)
            fits = all(n is None or n >= needed for n, needed in zip(sides, least, strict=True))
            if fits and (found or expected) and (None in (found, expected) or found == expected):
                return expected or int(found)
        pattern = self._from_last(("images", "height", "width", str(expected or "channels")))
        raise ValueError(
            f"`{name}` must have the shape ({', '.join(pattern)}), with a height of at least "
            f"{least[0]} and a width of at least {least[1]}. Received: {name}.shape={tuple(shape)}"
        )

    def output_shape(self, shape: Sequence[Any], channels: int) -> tuple[Any, ...]:
        images, *sides, _ = self._to_last(shape)
        for side, length in enumerate(sides):
            if length is not None:
                padded = length + sum(self._margins(side, length))
                sides[side] = (padded - self.size[side]) // self.stride[side] + 1
        return self._from_last((images, *sides, self.outputs(channels)))

    def fit(self, data: Any, channels: int | None) -> WhiteningTransform:
        """The transform of all patches that lie within the images, made a slice at a time."""
        summary, options = None, Options(self.method, shrinkage=self.shrinkage)
        unpadded = replace(self, padding=(0, 0))
        for name, images in _batches(data):
            channels = unpadded.channels(name, images.shape, channels)
            # Ask for every component, since PCA would otherwise keep at most one for each patch.
            options = replace(options, n_components=self.shapes(channels)["bias"][0])
            for window in unpadded._windows(name, images, channels):
                patches = self._side_by_side(namespace_of(window), window)
                summary = sources.add(summary, name, patches, options, self._axis)
        if summary is None or summary.count < 2:
            raise ValueError(
                "`data` must hold at least two patches. If it is an iterator, it may be used up."
            )
        return from_summary(summary, options)

    def values(self, transform: WhiteningTransform) -> list[NDArray[Any]]:
        """An array for each of `shapes`."""
        mean, matrix = transform.mean.reshape(math.prod(self.size), -1), transform.matrix().T
        # Taking the center off first keeps a large mean out of the product. The bias makes up for
        # the rest of the mean, and for the rounding of the center.
        center = mean.mean(axis=0).astype(np.float32)
        bias = (center - mean).ravel() @ matrix
        return [center, matrix.reshape(self.shapes(len(center))["kernel"]), bias]

    def inner_rows(self, y: NDArray[Any]) -> NDArray[Any]:
        """A row for each output of a patch without padding. Only those were made white."""
        y = np.moveaxis(y, -3, -1) if self.channels_first else y
        margins = [n // 2 for n in self.size] if isinstance(self.padding, str) else self.padding
        top, left = (-(-margin // step) for margin, step in zip(margins, self.stride, strict=True))
        inner = y[..., top : y.shape[-3] - top, left : y.shape[-2] - left, :]
        return inner.reshape(-1, y.shape[-1])

    def apply(self, xp: Namespace, x: Array, weights: Sequence[Array]) -> Array:
        """The convolution of a batch of images, or of one."""
        if len(x.shape) == 3:
            return self.apply(xp, x[None], weights)[0]
        center, kernel, bias = weights
        x = self.centered(xp, x, center)
        if not self.channels_first and (y := xp.convolution(x, kernel, self.stride)) is not None:
            return y + bias
        patches = self._side_by_side(xp, x)
        outputs = self.outputs(int(center.shape[0]))
        matrix = xp.reshape(kernel, (outputs, outputs))
        images, height, width, _ = self._to_last(xp.shape(patches))
        # Without TF32, some libraries would need the activations in float64.
        multiply = xp.product if xp.tf32 and self.shrinkage >= _TOLERATES_TF32 else xp.multi_dot
        if self.channels_first:  # Moving the channels would take longer than the product.
            planes = xp.reshape(patches, (images, outputs, height * width))
            y = multiply(xp.matrix_transpose(matrix), planes) + bias[:, None]
        else:
            y = multiply(xp.reshape(patches, (-1, outputs)), matrix) + bias
        return xp.reshape(y, self._from_last((images, height, width, outputs)))

    def centered(self, xp: Namespace, images: Array, center: Array) -> Array:
        """``images − center``, with the padding around it."""
        channels = self.channels("input", tuple(images.shape), int(center.shape[0]))
        images = xp.with_shape(images, self._from_last((None, None, None, channels)))
        images = images - xp.reshape(center, self._from_last((1, 1, 1, channels)))
        if self.padding == (0, 0):
            return images
        zero = xp.array_like(0.0, images)
        for side, axis in enumerate((2, 3) if self.channels_first else (1, 2)):
            shape = xp.shape(images)
            before, after = (
                xp.broadcast_to(zero, (*shape[:axis], margin, *shape[axis + 1 :]))
                for margin in self._margins(side, shape[axis])
            )
            images = xp.concat([before, images, after], axis=axis)
        return images

    def _margins(self, side: int, length: Any) -> tuple[Any, Any]:
        """The padding before and after ``length`` pixels. In a graph that may be a tensor."""
        if not isinstance(self.padding, str):
            return self.padding[side], self.padding[side]
        # A patch starts at every stride, and the last one reaches this far beyond the image.
        size, stride = self.size[side], self.stride[side]
        total = size - 1 if stride == 1 else size - 1 - (length - 1) % stride
        if size < stride:
            total = (total + abs(total)) // 2  # max(total, 0), for a tensor too
        return total // 2, total - total // 2

    def _side_by_side(self, xp: Namespace, images: Array) -> Array:
        """The images with a whole patch in place of each pixel's channels."""
        # Counted from the end, so that the height and the width need not be known.
        rows, columns = (
            [slice(i, i + 1 - size or None, stride) for i in range(size)]
            for size, stride in zip(self.size, self.stride, strict=True)
        )
        every = slice(None)
        indices = [self._from_last((every, row, col, every)) for row in rows for col in columns]
        return xp.concat([images[index] for index in indices], axis=self._axis)

    def _windows(self, name: str, images: Any, channels: int) -> Iterator[Array]:
        """Overlapping parts of ``images`` that hold each patch once, and few enough of them."""
        grid = self._to_last(self.output_shape(tuple(images.shape), channels))
        for some, *positions, _ in slices(grid, whole=[3]):
            pixels = [
                slice(each.start * stride, (each.stop - 1) * stride + size)
                for each, size, stride in zip(positions, self.size, self.stride, strict=True)
            ]
            window = as_array(name, images[self._from_last((some, *pixels, slice(None)))])
            require_finite(name, window, some.start)
            yield window

    @property
    def _axis(self) -> int:
        return 1 if self.channels_first else 3

    def _to_last(self, axes: Sequence[Any]) -> tuple[Any, ...]:
        """What is given for each axis of the images, in the order that has the channels last."""
        return (axes[0], axes[2], axes[3], axes[1]) if self.channels_first else tuple(axes)

    def _from_last(self, axes: Sequence[Any]) -> tuple[Any, ...]:
        return (axes[0], axes[3], axes[1], axes[2]) if self.channels_first else tuple(axes)


def _batches(data: Any) -> Iterator[tuple[str, Any]]:
    """The images of each batch, with their name for messages."""
    if hasattr(data, "shape"):
        yield "data", sliceable("data", without_labels(data))
    elif isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be an array of images, or batches such as a DataLoader's. "
            f"Received: {type(data).__name__}"
        )
    else:
        for index, batch in enumerate(as_batches(data)):
            name = f"data[{index}]"
            yield name, sliceable(name, without_labels(batch))
