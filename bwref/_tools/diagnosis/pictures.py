"""What the paper's pictures need of a layer: spectra (Figure 4b) and one sample (Figure 1)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._naming import published_as

_MOST_EIGENVALUES = 96


@published_as("bwref.pictures")
@dataclass(frozen=True)
class Spectrum:
    """Some eigenvalues of a covariance, over its largest. The largest has the number 1."""

    method: str | None  # that whitened the input, or None for the input itself
    group_size: int
    numbers: tuple[int, ...]
    values: tuple[float, ...]


@published_as("bwref.pictures")
@dataclass(frozen=True)
class Scatter:
    """Two features of one sample's output, in each batch."""

    method: str
    group_size: int
    features: tuple[int, int]
    points: tuple[tuple[float, float], ...]


def spectrum(method: str | None, group_size: int, covariance: NDArray[Any], rank: int) -> Spectrum:
    values = np.linalg.eigvalsh(covariance)[::-1][:rank]
    values = values[values > 0]
    places = np.unique(np.linspace(0, len(values) - 1, min(len(values), _MOST_EIGENVALUES)).round())
    shown = values[places.astype(int)] / values.max(initial=0)
    return Spectrum(method, group_size, tuple(int(x) + 1 for x in places), tuple(shown.tolist()))


def scatters(
    outputs: Mapping[tuple[str, int], Sequence[NDArray[Any]]], group_size: int
) -> tuple[Scatter, ...]:
    """For each method in groups of this size, from the `Observer`'s ``outputs``.

    It takes the probe that standardizing disturbs by a middling amount, since an outlier would not
    be typical, and the first two features that are not dead.
    """
    spread = np.stack(outputs["bn", 1]).std(axis=0)
    if spread.shape[1] < 2:
        return ()
    probe = np.argsort(spread.mean(axis=1))[len(spread) // 2]
    first, second = sorted(map(int, np.argsort(spread[probe] == 0, kind="stable")[:2]))
    return tuple(
        Scatter(
            method,
            size,
            (first, second),
            tuple((float(y[probe, first]), float(y[probe, second])) for y in batches),
        )
        for (method, size), batches in outputs.items()
        if method == "bn" or size == group_size
    )
