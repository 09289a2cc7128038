"""Linear maps of rows, held as one matrix, as two, or in a symmetric low-rank form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.checks import MAX_ENTRIES
from bwref._arrays.namespaces import Array, Namespace


class Dense(NamedTuple):
    """``x ↦ x A``."""

    matrix: Any  # (inputs, outputs)

    def apply(self, xp: Namespace, rows: Array) -> Array:
        return xp.multi_dot(rows, self.matrix)

    def dense(self) -> "Dense":
        return self

    @property
    def outputs(self) -> int:
        return int(self.matrix.shape[1])


class Product(NamedTuple):
    """``x ↦ x A Bᵀ``."""

    first: Any  # A, (d, k)
    second: Any  # B, (d, k)

    def apply(self, xp: Namespace, rows: Array) -> Array:
        return xp.multi_dot(rows, self.first, xp.matrix_transpose(self.second))

    def dense(self) -> Dense:
        if self.outputs**2 > MAX_ENTRIES:
            raise ValueError(
                f"The matrix for {self.outputs:,} features would have more than {MAX_ENTRIES:,} "
                "entries. Use the transform in its low-rank form, with `apply` and `invert`."
            )
        return Dense(self.first @ self.second.T)

    @property
    def outputs(self) -> int:
        return int(self.second.shape[0])


class LowRank(NamedTuple):
    """``x ↦ x diag(before) (rest · I + V diag(excess) Vᵀ) diag(after)``, for orthonormal V."""

    basis: Any  # V, (d, k)
    excess: Any  # (k,)
    rest: Any  # (), the gain of all that is orthogonal to V
    before: Any  # (d,)
    after: Any  # (d,)

    def apply(self, xp: Namespace, rows: Array) -> Array:
        rows = rows * self.before
        scores = xp.multi_dot(rows, self.basis) * self.excess
        inside = xp.multi_dot(scores, xp.matrix_transpose(self.basis))
        result: Array = (inside + rows * self.rest) * self.after
        return result

    def dense(self) -> Dense:
        matrix = Product(self.basis * self.excess, self.basis).dense().matrix
        matrix[np.diag_indices(self.outputs)] += self.rest
        matrix *= self.before[:, None]
        matrix *= self.after
        return Dense(matrix)

    @property
    def outputs(self) -> int:
        return int(self.basis.shape[0])


Map = Dense | Product | LowRank


def from_arrays(arrays: Sequence[Array]) -> Map:
    kinds: dict[int, type[Map]] = {1: Dense, 2: Product, 5: LowRank}
    return kinds[len(arrays)](*arrays)
