"""How much a sequence of matrices varies, entry by entry: Eq. 4 of Huang et al. (2020)."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from bwref._arrays.inputs import read, require_finite
from bwref._arrays.namespaces import Array, namespace_of
from bwref._naming import published_as


@published_as("bwref.sequences")
class Diversity(NamedTuple):
    """The running moments of matrices ``M₁ … M_T``. Make one with `diversity`.

    Attributes:
        length: T.
        mean: Each entry's mean, in the shape of one matrix, as all the results are.
        scatter: Each entry's sum of squared deviations from it.

    Example:
        >>> so_far = diversity([[[1.0]]]).update([[3.0]])
        >>> so_far.length, so_far.mean.tolist(), so_far.deviation.tolist()
        (2, [[2.0]], [[1.0]])
    """

    length: int
    mean: Any
    scatter: Any

    def update(self, matrix: Any) -> "Diversity":
        """The moments after one more matrix, by Welford's recurrence."""
        matrix = read("mean", self.mean).companion("matrix", matrix, tuple(self.mean.shape))
        require_finite("matrix", matrix)
        return extended(self, namespace_of(matrix).stop_gradient(matrix))

    @property
    def deviation(self) -> Any:
        """δ: each entry's standard deviation, ``√(Σₜ (Mₜ − mean)² / T)``."""
        return namespace_of(self.mean).sqrt(self.scatter / self.length)

    @property
    def normalized(self) -> Any:
        """δ̃: the δ of ``Mₜ / √(Σₜ Mₜ²)``, or 0 where an entry is always 0. At most ``1 / √T``."""
        xp = namespace_of(self.mean)
        squares = self.scatter + self.length * self.mean * self.mean
        return self.deviation / xp.sqrt(xp.where(squares > 0, squares, 1.0))


def extended(sums: Diversity, matrix: Array) -> Diversity:
    change, length = matrix - sums.mean, sums.length + 1
    scatter = sums.scatter + change * change * (sums.length / length)
    return Diversity(length, sums.mean + change / length, scatter)


def diversity(matrices: Iterable[Any]) -> Diversity:
    """The diversity δ and δ̃ of a sequence, such as each training batch's Σ or G.

    The more a sequence varies, the worse its moving average estimates. It is read once, in
    memory that does not grow with its length, and summed in float64 where the library has it.

    Args:
        matrices: Any iterable of arrays of one shape.

    Example:
        >>> result = diversity([[[3.0, 0.0]], [[-4.0, 0.0]]])
        >>> result.deviation.tolist(), result.normalized.tolist()
        ([[3.5, 0.0]], [[0.7, 0.0]])
    """
    result = None
    for matrix in matrices:
        if result is None:
            xp, first, _ = read("matrix", matrix)
            zeros = xp.zeros_like(xp.widen(first))
            result = Diversity(0, zeros, zeros)
        result = result.update(matrix)
    if result is None:
        raise ValueError("`matrices` must hold at least one matrix. Received an empty sequence")
    return result
