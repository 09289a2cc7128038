"""The third and fourth moments behind Ledoit and Wolf's shrinkage, in a form that merges."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.moments import Moments


class HigherMoments(NamedTuple):
    """``E[q zᵀ]`` and ``E[q qᵀ]`` of centred samples z.

    The estimate needs only ``E‖z‖⁴``, so q is ``‖z‖²``. But if the features are to be standardized,
    by scales that are known only after the pass, q holds each feature's square.
    """

    third: NDArray[Any]  # (1, d) or (d, d)
    fourth: NDArray[Any]  # (1, 1) or (d, d)

    @classmethod
    def measure(cls, xp: Namespace, centered: Array, per_feature: bool) -> "HigherMoments":
        centered = xp.widen(centered)
        squares = centered * centered
        if not per_feature:
            squares = xp.sum(squares, axis=1, keepdims=True)
        sums = (xp.to_numpy(xp.gram(squares, other)) for other in (centered, squares))
        return cls(*(total.astype(np.float64) / centered.shape[0] for total in sums))

    def about(self, own: Moments, point: NDArray[Any]) -> "HigherMoments":
        """The same moments about ``point``, by expanding ``z + shift``."""

        def collapse(x: NDArray[Any], axis: int = 0) -> Any:
            return x.sum(axis, keepdims=True) if len(self.fourth) == 1 else x

        shift, covariance = own.mean - point, own.covariance[0]
        variances, offset = collapse(np.diagonal(covariance)), collapse(shift**2)
        tilted = collapse(shift[:, None] * covariance)
        cross = 2 * collapse(self.third * shift, 1) + np.outer(variances + offset / 2, offset)
        return HigherMoments(
            self.third + 2 * tilted + np.outer(variances + offset, shift),
            self.fourth + cross + cross.T + 4 * collapse(tilted * shift, 1),
        )

    def fourth_power(self, weights: NDArray[Any]) -> float:
        """``E‖z‖⁴`` with each feature's square weighted, if they were kept apart."""
        if len(self.fourth) < len(weights):
            return float(self.fourth[0, 0])
        return float(weights @ self.fourth @ weights)


def ledoit_wolf(
    count: int, features: int, trace: float, square_norm: float, fourth_power: float
) -> float:
    """The shrinkage with the least expected squared error, from ``tr S``, ``‖S‖²`` and ``E‖z‖⁴``.

    It is the sampling variance of ``S = zᵀz / m`` over its squared distance from ``(tr S / d) I``.
    """
    distance = square_norm - trace**2 / features
    variance = (fourth_power - square_norm) / count
    return min(1.0, variance / distance) if features > 1 and min(distance, variance) > 0 else 0.0
