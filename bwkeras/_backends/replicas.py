"""The replicas of a data-parallel model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bwref._namespaces import Array, Namespace


@dataclass(frozen=True)
class Replicas:
    xp: Namespace
    count: int
    all_reduce: Callable[[Array], Array]
    """Sums one tensor over the replicas, differentiably."""

    def pool(self, *tensors: Array) -> tuple[Array, ...]:
        """Sum tensors of static shape over the replicas, in one exchange."""
        xp = self.xp
        packed = xp.concat([xp.reshape(tensor, (-1,)) for tensor in tensors], axis=0)
        parts = xp.split(self.all_reduce(packed)[None, :], [math.prod(t.shape) for t in tensors])
        return tuple(xp.reshape(p, tuple(t.shape)) for p, t in zip(parts, tensors, strict=True))
