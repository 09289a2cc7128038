"""What a norm is at inference: an affine map, which `freeze` folds into other weights."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import namespace_of
from bwref._batch.recovery import blocks_of, combine
from bwref._matrices.moments import Moments
from bwref._tools.views import NormView, Values

_ENTRIES_AT_ONCE = 2**22
_MAX_GROWTH = 1.1
_UNCHANGED = 1e-5
"""A map that differs from another by this share has only been rounded."""
_LEAST_VARIANCE = 1e-6
"""As a share of the variance with its ridge. A batch norm whose ε is 0 cannot divide by less."""


@dataclass(frozen=True, eq=False)
class Affine:
    """The map ``x -> (x − center) A + shift``, in float64.

    Attributes:
        multiply: Takes an array of shape (rows, features), and gives ``rows A``.
        block: A is block diagonal, with blocks this wide. The last may be narrower.
    """

    multiply: Callable[[Values], Values]
    center: Values
    shift: Values
    block: int

    @staticmethod
    def of(norm: NormView) -> "Affine":
        groups, whitening, (weight, bias) = norm.groups, norm.whitening(), norm.recovery()
        xp, blocks = namespace_of(whitening), blocks_of(groups, weight)
        combined = combine(xp, groups, whitening, weight)

        def multiply(rows: Values) -> Values:
            return np.asarray(blocks.apply(xp, combined, rows))

        # A full coloring from `convert` stays within the groups until it is trained.
        group = np.arange(groups.features) // groups.size
        joins_groups = weight.ndim == 2 and weight[group[:, None] != group].any()
        return Affine(multiply, norm.mean(), bias, groups.features if joins_groups else groups.size)

    @property
    def features(self) -> int:
        """Of the input."""
        return len(self.center)

    def at(self, point: Values | float) -> Values:
        """The map's value. At the bias of the layer before, it is the bias of the folded layer."""
        return np.asarray(self.multiply((point - self.center)[None])[0] + self.shift)

    def fold(self, kernel: Values, axis: int = -1) -> Values:
        """The kernel of the folded layer, from one that has its outputs along ``axis``."""
        moved = np.moveaxis(kernel.astype(np.float64), axis, -1)
        rows = self.multiply(moved.reshape(-1, self.features))
        return np.moveaxis(rows.reshape(*moved.shape[:-1], -1), -1, axis)

    def folds_into(self, groups: int) -> bool:
        """Whether it only mixes outputs that a convolution in ``groups`` makes from one input."""
        return groups == 1 or self.features // groups % self.block == 0

    def blocks(self, width: int) -> Values:
        """The diagonal blocks of A side by side, at a multiple of `block`: (width, outputs)."""
        return self.multiply(self._selectors(np.arange(width), width))

    def gain(self, errors: Values | float = 1.0) -> float:
        """The most that an output can change if the inputs are off by up to ``errors``."""
        # A few rows of A at a time, since a low-rank map may be too large to write out.
        pieces = -(-self.block * self.features // _ENTRIES_AT_ONCE)
        totals = sum(
            np.abs(self.multiply(self._selectors(rows, self.block) * errors)).sum(axis=0)
            for rows in np.array_split(np.arange(self.block), pieces)
        )
        return float(np.max(totals))

    def _selectors(self, rows: Values, width: int) -> Values:
        """Inputs that each pick out one of these rows from every block at once."""
        return np.asarray(np.arange(self.features) % width == rows[:, None], np.float64)


class Convolution(NamedTuple):
    """A convolution of images, without padding."""

    kernel: Values  # (height, width, inputs, outputs)
    bias: Values
    strides: tuple[int, int]

    def then(self, second: "Convolution", dilation: Sequence[int]) -> "Convolution":
        """The one convolution that equals this one followed by ``second``, which may be dilated."""
        first = self.kernel.astype(np.float64)
        height, width, inputs, _ = first.shape
        # Each tap of the second kernel sees a copy of the first, this many pixels from the next.
        spacing = np.multiply(self.strides, dilation)
        taps = second.kernel.shape[:2]
        sides = spacing * np.subtract(taps, 1) + (height, width)
        kernel, bias = np.zeros((*sides, inputs, len(second.bias))), second.bias.astype(np.float64)
        for tap in np.ndindex(taps):
            top, left = spacing * tap
            kernel[top : top + height, left : left + width] += first @ second.kernel[tap]
            bias += self.bias @ second.kernel[tap]
        down, across = np.multiply(self.strides, second.strides).tolist()
        return Convolution(kernel, bias, (down, across))


def kernel_gain(kernel: Values, axis: int = -1) -> float:
    """As `Affine.gain`, for a kernel that has its outputs along ``axis``."""
    rows = np.moveaxis(kernel, axis, 0).reshape(kernel.shape[axis], -1)
    return float(np.abs(rows).sum(axis=1).max())


def weights_of(norm: NormView) -> Values:
    """A batch norm's scale, shift, mean and variance as four rows, for `gets_weights_back`."""
    return np.stack([*norm.recovery(), norm.mean(), norm.second_moments()])


def gets_weights_back(standard: NormView, weights: Values, norm: NormView) -> bool:
    """Give a batch norm its old ``weights``, and tell whether it then equals ``norm``.

    It does if `convert` kept the predictions and ``norm`` has not trained since.
    """
    for variable, values in zip(standard.variables, weights, strict=False):
        if variable is not None:
            standard.write(variable, values)
    old, new = Affine.of(standard), Affine.of(norm)
    # Each feature moves by one deviation, so that no unit matters.
    deviations = np.sqrt(np.einsum("gii->gi", norm.covariance())).ravel()[: new.features]
    steps = new._selectors(np.arange(new.block), new.block) * deviations
    expected, found = (np.vstack([x.multiply(steps), x.at(new.center)]) for x in (old, new))
    return bool(np.abs(found - expected).max() <= _UNCHANGED * np.abs(expected).max())


def mixing_once_trained(norm: NormView) -> Affine | None:
    """A map with the blocks that training will have to fold, so that a refusal can come early."""
    return Affine.of(norm) if norm.groups.size > 1 else None


def split_into(standard: NormView, norm: NormView) -> Affine | None:
    """Write a whitening ``norm`` as a linear map and then the batch norm ``standard``.

    This sets the batch norm's variables, and returns the map for the layer before it to take on,
    or None if the batch norm needs none. The map has no shift, so that layer needs no bias.
    """
    affine, (scale, shift) = Affine.of(norm), standard.variables[:2]
    gains, variances = _gains_and_variances(affine, norm)
    deviations = np.sqrt(variances + standard.settings.epsilon)
    if scale is None:
        gains = 1 / deviations
    elif shift is None:  # Then only a gain can carry a constant output that is not 0.
        gains = np.where((gains == 0) & (affine.shift != 0), 1, gains)
    # A gain of 0 makes an output constant by itself. The filter before it stays, to train again.
    silent = gains == 0
    divisors = np.where(silent, 1, gains)

    def multiply(rows: Values) -> Values:
        return np.where(silent, rows, affine.multiply(rows) / divisors)

    ones = np.ones((1, affine.features))
    is_identity = affine.block == 1 and np.allclose(multiply(ones), 1, 0, 1e-12)
    mean = multiply(affine.center[None])[0]
    if shift is None:
        mean -= affine.shift / divisors
    standard.store(Moments(np.ones(()), mean, variances[:, None, None]))
    for variable, values in ((scale, gains * deviations), (shift, affine.shift)):
        if variable is not None:
            standard.write(variable, values)
    return None if is_identity else Affine(multiply, 0 * mean, 0 * mean, affine.block)


def _gains_and_variances(affine: Affine, norm: NormView) -> tuple[Values, Values]:
    """What the batch norm multiplies each feature by, and the variances of its input.

    Any gains give the same predictions. With these, the layer before keeps the variance of each
    output, and a map that only scales leaves it as it is. So the result can be trained further.
    """
    xp, groups = namespace_of(affine.center), norm.groups
    blocks = Groups(affine.features, affine.block)
    matrices = np.asarray(blocks.stack(xp, affine.blocks(affine.block))).swapaxes(0, 1)
    covariance = np.asarray(groups.to_block_diagonal(xp, norm.covariance(), blocks))

    def diagonal(stack: Values) -> Values:
        return np.asarray(blocks.unstack(xp, np.diagonal(stack, axis1=1, axis2=2)))

    transposed = matrices.swapaxes(1, 2)
    before, after = diagonal(covariance), diagonal(transposed @ covariance @ matrices)
    gains = np.copysign(np.sqrt(np.abs(after / before)), diagonal(matrices))
    # The ridge's share of each variance. A constant output keeps its input, and so that one's.
    epsilon, varies = norm.settings.epsilon, after != 0
    ridge = epsilon * diagonal(transposed @ matrices)
    share = np.where(varies, ridge / np.where(varies, after, 1), epsilon / before)
    return gains, before * np.maximum(1 - share, _LEAST_VARIANCE)


def warn_of_growth(with_batch_norms: int, frozen: int) -> None:
    """Compare the frozen model's number of parameters with what batch norms would need."""
    if frozen > _MAX_GROWTH * with_batch_norms:
        warnings.warn(
            f"The frozen model has {frozen:,} parameters, {frozen / with_batch_norms - 1:.0%} more "
            f"than the {with_batch_norms:,} that it would have with batch normalization: whitening "
            "that is not folded into the layer before it keeps matrices of its own.",
            stacklevel=3,
        )
