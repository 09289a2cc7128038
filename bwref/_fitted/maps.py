"""Linear maps of rows, held as one matrix or in a low-rank form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bwref._namespaces import Array, Namespace
from bwref._settings import MAX_ENTRIES


class Dense(NamedTuple):
    """``x ↦ x A``."""

    matrix: Array  # (inputs, outputs)

    def apply(self, xp: Namespace, rows: Array) -> Array:
        return xp.chain(rows, self.matrix)

    def dense(self) -> "Dense":
        return self

    @property
    def outputs(self) -> int:
        return int(self.matrix.shape[1])


class LowRank(NamedTuple):
    """``x ↦ x diag(before) (rest · I + V diag(excess) Vᵀ) diag(after)``, for orthonormal V."""

    basis: Array  # V, (d, k)
    excess: Array  # (k,)
    rest: Array  # (), the gain of all that is orthogonal to V
    before: Array  # (d,)
    after: Array  # (d,)

    def apply(self, xp: Namespace, rows: Array) -> Array:
        rows = rows * self.before
        scores = xp.chain(rows, self.basis) * self.excess
        return (xp.chain(scores, xp.matrix_transpose(self.basis)) + self.rest * rows) * self.after

    def dense(self) -> Dense:
        if self.outputs**2 > MAX_ENTRIES:
            raise ValueError(
                f"The matrix for {self.outputs:,} features would have more than {MAX_ENTRIES:,} "
                "entries. Use the transform in its low-rank form, with `apply` and `invert`."
            )
        matrix = (self.basis * self.excess) @ self.basis.T
        matrix[np.diag_indices(self.outputs)] += self.rest
        matrix *= self.before[:, None]
        matrix *= self.after
        return Dense(matrix)

    @property
    def outputs(self) -> int:
        return int(self.basis.shape[0])


Map = Dense | LowRank


def from_arrays(arrays: Sequence[Array]) -> Map:
    return Dense(*arrays) if len(arrays) == 1 else LowRank(*arrays)
