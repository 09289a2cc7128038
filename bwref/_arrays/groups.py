"""Consecutive groups of features, and the stacks of matrices that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass

from bwref._arrays.namespaces import Array, Namespace


@dataclass(frozen=True)
class Groups:
    """``features`` cut into groups of ``size``, the last of which may be smaller.

    Their matrices travel as one stack of `shape`, with the last one padded. Statistics of
    each example have the batch axis before that.
    """

    features: int
    size: int

    @classmethod
    def of(cls, vector: Array, matrices: Array) -> "Groups":
        """The groups that one value per feature and a stack of matrices belong to."""
        return cls(int(vector.shape[-1]), int(matrices.shape[-1]))

    @property
    def whole(self) -> "Groups":
        """The same features as one group."""
        return Groups(self.features, self.features)

    @property
    def count(self) -> int:
        return -(-self.features // self.size)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.count, self.size, self.size)

    def stack(self, xp: Namespace, vectors: Array) -> Array:
        """(..., features) -> (..., count, size), padded with zeros."""
        padded = xp.pad_to(vectors, (*vectors.shape[:-1], self.count * self.size))
        return xp.reshape(padded, (*xp.shape(vectors)[:-1], self.count, self.size))

    def unstack(self, xp: Namespace, stacked: Array) -> Array:
        """(..., count, size) -> (..., features)."""
        flat = xp.reshape(stacked, (*xp.shape(stacked)[:-2], self.count * self.size))
        return flat[..., : self.features] if self.features % self.size else flat

    def real(self, xp: Namespace, like: Array) -> Array:
        """A stack with 1 for the entries of real features, and 0 for the padding."""
        real = self.stack(xp, xp.broadcast_to(xp.array_like(1.0, like), (self.features,)))
        return real[..., :, None] * real[..., None, :]

    def apply(self, xp: Namespace, matrices: Array, rows: Array) -> Array:
        """``G x`` for each of a few rows x, by its groups' matrices."""
        stacked = xp.permute_dims(self.stack(xp, rows), (1, 2, 0))
        return self.unstack(xp, xp.permute_dims(xp.multi_dot(matrices, stacked), (2, 0, 1)))

    def unpad(self, matrices: Array) -> tuple[Array, ...]:
        """The full groups, then any smaller last group as a stack of its own.

        Methods see only these, so padding cannot change ItN's trace or PCA's order.
        """
        last = self.features % self.size
        if not last:
            return (matrices,)
        return (matrices[..., :-1, :, :], matrices[..., -1:, :last, :last])

    def pad(self, xp: Namespace, parts: Sequence[Array]) -> Array:
        """Undo `unpad`. The padding is that of the identity."""
        if len(parts) == 1:
            return parts[0]
        full, last = parts
        square = (self.size, self.size)
        kept = xp.pad_to(xp.identity(last.shape[-1], last), square)
        filler = xp.identity(self.size, last) - kept
        return xp.concat([full, xp.pad_to(last, (*last.shape[:-2], *square)) + filler], axis=-3)

    def to_block_diagonal(self, xp: Namespace, matrices: Array, wider: "Groups") -> Array:
        """Set these groups' matrices on the diagonals of those of the ``wider`` groups."""
        if wider.size == self.size:
            return matrices
        size, per_block = self.size, -(-wider.size // self.size)
        matrices = xp.pad_to(matrices, (wider.count * per_block, size, size))
        blocks = xp.reshape(matrices, (wider.count, per_block, size, 1, size))
        on_diagonal = blocks * xp.identity(per_block, matrices)[:, None, :, None]
        wide = xp.reshape(on_diagonal, (wider.count, per_block * size, per_block * size))
        return _cropped(wide, wider.shape)

    def from_block_diagonal(self, xp: Namespace, matrices: Array, wider: "Groups") -> Array:
        """Take these groups' matrices from the diagonals of those of the ``wider`` groups."""
        if wider.size == self.size:
            return matrices
        size, per_block = self.size, -(-wider.size // self.size)
        matrices = xp.pad_to(matrices, (wider.count, per_block * size, per_block * size))
        blocks = xp.reshape(matrices, (wider.count, per_block, size, per_block, size))
        kept = xp.sum(blocks * xp.identity(per_block, matrices)[:, None, :, None], axis=3)
        return _cropped(xp.reshape(kept, (wider.count * per_block, size, size)), self.shape)


def _cropped(stack: Array, shape: tuple[int, int, int]) -> Array:
    # PyTorch's batched gradients refuse a slice that takes everything.
    return stack if tuple(stack.shape) == shape else stack[: shape[0], : shape[1], : shape[2]]
