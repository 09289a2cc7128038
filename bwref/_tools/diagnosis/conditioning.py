"""How unequal the variances along a layer's principal axes are, beyond what chance would give.

With few samples, a covariance's extreme eigenvalues are mostly chance: 2,048 rows of 512
independent features have a condition number of 9. So the axes are found in one half of the
examples, and the variance along each is measured in the other half.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._analysis.spectrum import eigenvalues
from bwref._arrays.namespaces import namespace_of


class Conditioning(NamedTuple):
    rank: int
    condition: float  # within the rank
    mean_variance: float  # along those axes


def measure(
    covariance: NDArray[Any],
    halves: Sequence[NDArray[Any]],
    *,
    rounding: float = 2.0**-23,
    mean: Any = 0.0,
    most_axes: int | None = None,
) -> Conditioning:
    """From the covariance of all examples, and those of two ``halves`` that share none.

    Axes whose variance the input's ``rounding`` and ``mean`` explain do not count.
    """
    values = np.asarray(eigenvalues(namespace_of(covariance), covariance, rounding, mean))
    values = values[values > 0][:most_axes]
    if not len(values):
        return Conditioning(0, 1.0, 0.0)
    if len(halves) == 2:
        first, second = halves
        held_out = _variances_along(first, second) + _variances_along(second, first)
        values = np.clip(held_out[: len(values)] / 2, values[-1], values[0])
    return Conditioning(len(values), float(values.max() / values.min()), float(values.mean()))


def _variances_along(axes_of: NDArray[Any], covariance: NDArray[Any]) -> NDArray[Any]:
    """The variances that ``covariance`` has along the principal axes of another, largest first."""
    # With the large features first, the decomposition keeps the digits of the small ones.
    order = np.argsort(-np.diagonal(axes_of))
    block = np.ix_(order, order)
    axes = np.linalg.eigh(axes_of[block])[1][:, ::-1]
    return np.asarray(np.sum(axes * (covariance[block] @ axes), axis=0))
