"""One norm layer's activations, reduced batch by batch."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import bwref
from bwkeras._inspect.norms import Norm
from bwref.internal import DEFAULT_METHOD, METHODS, Groups, namespace_of, solve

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
        norm: Norm,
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
        self.samples: list[int] = []
        self.moments: dict[bool, bwref.Moments] = {}
        """Merged over the batches, by whether dropout was on."""
        self.outputs: dict[tuple[str, int], list[NDArray[Any]]] = {}
        """The probes in each batch, by method and group size."""
        self._probe_examples, self._num_batches, self._rng = probe_examples, num_batches, rng
        self._probes: NDArray[Any] | None = None
        self._finite = True

    def add(self, x: NDArray[Any], kept: NDArray[np.bool_], *, noisy: bool) -> None:
        """Take in a batch of shape (examples, positions, features)."""
        rows = x[..., : self.width][kept]
        self._finite &= bool(np.isfinite(rows).all())
        of_probes = int(kept[: self._probe_examples].sum())
        if not self._finite or len(rows) == of_probes:
            return
        self._merge(self._some(rows[of_probes:], _ROWS_FOR_MOMENTS), noisy)
        if noisy:
            return
        if self._probes is None:
            self._probes = self._some(rows[: max(1, of_probes)], _PROBES)
        self.samples.append(len(rows))
        if len(self.samples) <= self._num_batches:
            self._whiten(self._probes, rows)

    def problem(self) -> str | None:
        if not self._finite:
            return "its input holds NaN or infinity"
        return "it saw too few samples with dropout off" if len(self.samples) < 2 else None

    def _some(self, rows: NDArray[Any], most: int) -> NDArray[Any]:
        return rows[self._rng.permutation(len(rows))[:most]]

    def _merge(self, rows: NDArray[Any], noisy: bool) -> None:
        new = bwref.moments(rows.astype(np.float64), group_size=1 if noisy else None)
        self.moments[noisy] = self.moments[noisy].merge(new) if noisy in self.moments else new

    def _whiten(self, probes: NDArray[Any], rows: NDArray[Any]) -> None:
        xp = namespace_of(rows)
        sizes = sorted({min(size, self.width) for size in GROUP_SIZES})
        count, mean, widest = bwref.moments(rows, group_size=sizes[-1])
        for name in _CANDIDATE_METHODS:
            settings = replace(self.norm.settings, method=name, iterations=_ITERATIONS)
            for size in [1] if METHODS[name].diagonal else sizes:
                groups = Groups(self.width, size)
                covariance = groups.from_block_diagonal(xp, widest, Groups(self.width, sizes[-1]))
                whitening = solve(xp, settings, bwref.Moments(count, mean, covariance)).whitening
                output = groups.apply(xp, whitening, probes - mean)
                self.outputs.setdefault((name, size), []).append(xp.to_numpy(output))
