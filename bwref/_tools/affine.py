"""What a norm is at inference: an affine map, which `freeze` folds into other weights."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bwref._arrays.namespaces import namespace_of
from bwref._tools.views import NormView, Values

_ENTRIES_AT_ONCE = 2**22
_MAX_GROWTH = 1.1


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
        is_coloring = weight.ndim == 2

        def multiply(rows: Values) -> Values:
            whitened = np.asarray(groups.apply(namespace_of(rows), whitening, rows))
            return np.asarray(whitened @ weight.T if is_coloring else whitened * weight)

        # A coloring from `convert` stays within the groups until it is trained.
        group = np.arange(groups.features) // groups.size
        joins_groups = is_coloring and weight[group[:, None] != group].any()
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


def warn_of_growth(with_batch_norms: int, frozen: int) -> None:
    """Compare the frozen model's number of parameters with what batch norms would need."""
    if frozen > _MAX_GROWTH * with_batch_norms:
        warnings.warn(
            f"The frozen model has {frozen:,} parameters, {frozen / with_batch_norms - 1:.0%} more "
            f"than the {with_batch_norms:,} that it would have with batch normalization: whitening "
            "that is not folded into the layer before it keeps matrices of its own.",
            stacklevel=3,
        )
