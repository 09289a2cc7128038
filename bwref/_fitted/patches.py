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

from bwref._arrays.checks import MAX_ENTRIES, check_count, check_number, refuse
from bwref._arrays.inputs import as_array, require_finite
from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._arrays.slices import slices
from bwref._fitted import sources
from bwref._fitted.arrays import sliceable
from bwref._fitted.fit import from_summary
from bwref._fitted.options import Options
from bwref._fitted.transform import WhiteningTransform


@dataclass(frozen=True)
class Patches:
    """The checked settings of ``y = convolution(x − center, kernel) + bias``, without padding.

    A patch's values are ordered by row, then column, then channel, wherever the channels lie.
    """

    size: int
    stride: int
    method: str = "zca"
    shrinkage: float = 0.0
    channels_first: bool = False

    def __post_init__(self) -> None:
        checked = {
            "size": check_count("kernel_size", self.size, 1),
            "stride": check_count("stride", self.stride, 1),
            "method": Options(self.method).method,
            "shrinkage": check_number("shrinkage", self.shrinkage, "a number from 0 to 1", 1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def shapes(self, channels: int) -> dict[str, tuple[int, ...]]:
        """Those of the weights."""
        outputs = self.size**2 * channels
        if outputs**2 > MAX_ENTRIES:
            largest = math.isqrt(math.isqrt(MAX_ENTRIES) // channels)
            allowed = f"at most {largest} for {channels} channels, so that the kernel fits"
            raise refuse("kernel_size", self.size, f"{allowed} in {MAX_ENTRIES:,} entries")
        kernel = (self.size, self.size, channels, outputs)
        return {"center": (channels,), "kernel": kernel, "bias": (outputs,)}

    def channels(self, name: str, shape: Sequence[Any], expected: int | None) -> int:
        """The number of channels in images of this shape, which must hold a patch."""
        if len(shape) == 4:
            _, height, width, found = self._to_last(shape)
            holds_a_patch = all(n is None or n >= self.size for n in (height, width))
            if holds_a_patch and found and expected in (None, found):
                return expected or int(found)
        pattern = self._from_last(("images", "height", "width", str(expected or "channels")))
        raise ValueError(
            f"`{name}` must have the shape ({', '.join(pattern)}), with a height and a width of "
            f"at least {self.size}. Received: {name}.shape={tuple(shape)}"
        )

    def output_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        images, *sides, channels = self._to_last(shape)
        sides = [None if n is None else (n - self.size) // self.stride + 1 for n in sides]
        return self._from_last((images, *sides, self.size**2 * channels))

    def fit(self, data: Any, channels: int | None) -> WhiteningTransform:
        """The transform of all patches in ``data``, which are made a slice at a time."""
        summary, options = None, Options(self.method, shrinkage=self.shrinkage)
        for name, images in _batches(data):
            channels = self.channels(name, images.shape, channels)
            # Or PCA would give fewer outputs for fewer patches than that.
            options = replace(options, n_components=self.shapes(channels)["bias"][0])
            for window in self._windows(name, images):
                patches = self._side_by_side(namespace_of(window), window)
                summary = sources.add(summary, name, patches, options, self._axis)
        if summary is None or summary.count < 2:
            raise ValueError(
                "`data` must hold at least two patches. If it is an iterator, it may be used up."
            )
        return from_summary(summary, options)

    def values(self, transform: WhiteningTransform) -> list[NDArray[Any]]:
        """An array for each of `shapes`."""
        mean, matrix = transform.mean.reshape(self.size**2, -1), transform.matrix().T
        # Taking the center off first keeps a large mean out of the product. The bias makes up for
        # the rest of the mean, and for the rounding of the center.
        center = mean.mean(axis=0).astype(np.float32)
        bias = (center - mean).ravel() @ matrix
        return [center, matrix.reshape(self.shapes(len(center))["kernel"]), bias]

    def apply(self, xp: Namespace, x: Array, weights: Sequence[Array]) -> Array:
        center, kernel, bias = weights
        channels = self.channels("input", tuple(x.shape), int(center.shape[0]))
        outputs = self.size**2 * channels
        matrix = xp.reshape(kernel, (outputs, outputs))
        centered = x - xp.reshape(center, self._from_last((1, 1, 1, channels)))
        patches = self._side_by_side(xp, centered)
        images, height, width, _ = self._to_last(shape := xp.shape(patches))
        if self.channels_first:  # Moving the channels would take longer than the product.
            planes = xp.reshape(patches, (images, outputs, height * width))
            y = xp.multi_dot(xp.matrix_transpose(matrix), planes) + bias[:, None]
        else:
            y = xp.multi_dot(xp.reshape(patches, (-1, outputs)), matrix) + bias
        return xp.reshape(y, shape)

    def _side_by_side(self, xp: Namespace, images: Array) -> Array:
        """The images with a whole patch in place of each pixel's channels."""
        # Counted from the end, so that the height and the width need not be known.
        shifts = [slice(i, i + 1 - self.size or None, self.stride) for i in range(self.size)]
        every = slice(None)
        indices = [self._from_last((every, row, col, every)) for row in shifts for col in shifts]
        return xp.concat([images[index] for index in indices], axis=self._axis)

    def _windows(self, name: str, images: Any) -> Iterator[Array]:
        """Overlapping parts of ``images`` that hold each patch once, and few enough of them."""
        grid = self._to_last(self.output_shape(tuple(images.shape)))
        for some, *positions, _ in slices(grid, whole=[3]):
            pixels = [
                slice(each.start * self.stride, (each.stop - 1) * self.stride + self.size)
                for each in positions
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
    if isinstance(data, tuple) and sum(len(getattr(x, "shape", ())) == 4 for x in data) > 1:
        raise ValueError(
            "`data` is a tuple of several arrays of images. If they are batches, pass "
            "`list(data)`. If they are inputs and labels, pass only the inputs."
        )
    if hasattr(data, "shape") or isinstance(data, tuple):
        yield "data", sliceable("data", sources.without_labels(data))
    elif isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be an array of images, or batches such as a DataLoader's. "
            f"Received: {type(data).__name__}"
        )
    else:
        for index, batch in enumerate(data):
            name = f"data[{index}]"
            yield name, sliceable(name, sources.without_labels(batch))
