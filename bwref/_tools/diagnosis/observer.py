"""One norm layer's activations, reduced batch by batch."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import namespace_of
from bwref._batch.functions import moments
from bwref._batch.settings import DEFAULT_METHOD
from bwref._batch.shrinkage import shrunk
from bwref._matrices.methods import BUILT_IN, METHODS
from bwref._matrices.moments import Moments
from bwref._matrices.solve import whiten_groups
from bwref._tools.views import NormView

GROUP_SIZES = (4, 16, 64, 256)
"""The candidates. Each divides the next, so one covariance holds those of them all."""

MAX_FEATURES = 2048
"""Of a wider layer only the first features are examined, since their covariance is held whole."""

_CANDIDATE_METHODS = ("bn", "pca", "zca", "cholesky", DEFAULT_METHOD)
_PROBES = 32
_ROWS_FOR_MOMENTS = 4096
_ITERATIONS = 5


class Observer:
    """Merges the moments of a layer's input, and whitens probes by each batch's own statistics.

    The first ``probe_examples`` of every batch are the same.
    """

    def __init__(
        self,
        norm: NormView,
        rounding: float,
        probe_examples: int,
        num_batches: int,
        rng: np.random.Generator,
    ) -> None:
        self.norm = norm
        self.rounding = max(rounding, float(np.finfo(np.float32).eps))
        """The machine epsilon of the input."""
        self.features = norm.groups.features
        # Cut between the layer's own groups, so that its matrices still apply.
        size = norm.groups.size
        self.width = min(self.features, max(size, MAX_FEATURES // size * size))
        self.sizes = sorted({min(size, self.width) for size in GROUP_SIZES})
        """The candidates' group sizes."""
        self.samples: list[int] = []
        self.moments: Any = None
        """The `Moments` of all batches with dropout off, as one group."""
        self.halves: dict[int, Moments] = {}
        """Those of two parts of these batches that share no example."""
        self.means: list[NDArray[Any]] = []
        """Each of those batches' own mean."""
        self.moments_with_dropout: Moments | None = None
        """Those with dropout on, of each feature by itself."""
        self.outputs: dict[tuple[str, int], list[NDArray[Any]]] = {}
        """The probes in each batch, by method and group size."""
        self._probe_examples, self._num_batches, self._rng = probe_examples, num_batches, rng
        self._probes: NDArray[Any] | None = None
        self._finite = True

    def add(self, inputs: Any, mask: Any, *, with_dropout: bool, half: int | None) -> None:
        """Take in a batch, as the framework's tensors. It joins one of the `halves`, or none."""
        x, kept = self._by_position(inputs, mask)
        rows = x[..., : self.width][kept]
        self._finite &= bool(np.isfinite(rows).all())
        of_probes = int(kept[: self._probe_examples].sum())  # the rows that come from them
        if not self._finite or len(rows) == of_probes:
            return
        fresh = self._some(rows[of_probes:], _ROWS_FOR_MOMENTS).astype(np.float64)
        if with_dropout:
            new = moments(fresh, group_size=1)
            self.moments_with_dropout = _merged(self.moments_with_dropout, new)
            return
        new = moments(fresh, group_size=None)
        self.moments = _merged(self.moments, new)
        if half is not None:
            self.halves[half] = _merged(self.halves.get(half), new)
        self.means.append(new.mean)
        if self._probes is None:
            self._probes = self._some(rows[: max(1, of_probes)], _PROBES)
        self.samples.append(len(rows))
        if len(self.samples) <= self._num_batches:
            self._whiten(self._probes, rows)

    def problem(self) -> str | None:
        """Why nothing can be reported of this layer, if so."""
        if not self._finite:
            return "its input holds NaN or infinity"
        return "it saw too few samples with dropout off" if len(self.samples) < 2 else None

    def _some(self, rows: NDArray[Any], most: int) -> NDArray[Any]:
        return rows[self._rng.permutation(len(rows))[:most]]

    def _by_position(self, inputs: Any, mask: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The input as (examples, positions, features), and which positions are not masked."""
        x = np.moveaxis(self.norm.to_numpy(inputs), self.norm.settings.axis, -1)
        x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
        kept = np.ones((), bool) if mask is None else self.norm.to_numpy(mask).astype(bool)
        kept = np.broadcast_to(kept.T, x.shape[-2::-1]).T  # A mask covers the first axes.
        return x.reshape(len(x), -1, x.shape[-1]), kept.reshape(len(x), -1)

    def whitening(self, method: str, size: int, batch: Moments) -> Any:
        """The G of a candidate in training. The ``batch``'s groups have whole ones of this size."""
        xp, groups = namespace_of(batch.mean), Groups(self.width, size)
        settings = replace(
            self.norm.settings, method=method, iterations=_ITERATIONS, shrinkage=None
        )
        blocks = groups.from_block_diagonal(xp, batch.covariance, Groups.of(*batch[1:]))
        blocks = shrunk(xp, settings.shrinkage, groups, batch.count, blocks)
        return whiten_groups(xp, settings, batch._replace(covariance=blocks)).whitening

    def _whiten(self, probes: NDArray[Any], rows: NDArray[Any]) -> None:
        xp, batch = namespace_of(rows), moments(rows, group_size=self.sizes[-1])
        registered = [name for name in METHODS if not (name in BUILT_IN or name.endswith("-cor"))]
        for name in (*_CANDIDATE_METHODS, *registered):
            for size in [1] if METHODS[name].diagonal else self.sizes:
                whitening = self.whitening(name, size, batch)
                output = Groups(self.width, size).apply(xp, whitening, probes - batch.mean)
                self.outputs.setdefault((name, size), []).append(xp.to_numpy(output))


def _merged(so_far: Moments | None, new: Moments) -> Moments:
    return so_far.merge(new) if so_far else new
