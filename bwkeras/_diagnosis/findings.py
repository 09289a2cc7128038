"""From a layer's pooled activations to what is reported of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwkeras._diagnosis import advice
from bwkeras._diagnosis.advice import Candidate, Suggestion
from bwkeras._diagnosis.observer import Observer
from bwkeras._model_layers import to_numpy
from bwkeras.layers import BatchWhitening
from bwref import _matrices, _running, _snd, _spectrum
from bwref._groups import Groups
from bwref._namespaces import namespace_of

SHIFT_LIMIT = 1.2
"""A variance shift beyond this is flagged."""

_DROPOUT_LIMIT = 1.1
"""Dropout is blamed for a flagged shift if turning it on changes the variance by this much."""

_xp = namespace_of(np.zeros(()))


@dataclass(frozen=True)
class LayerReport:
    """One call of one norm layer. The manual's page on diagnosis defines each field."""

    name: str
    method: str
    group_size: int
    features: int
    samples: float
    samples_per_feature: float
    rank: int
    condition_before: float
    condition_after: float
    variance_shift: float
    mean_shift: float
    dropout_shift: float
    shift_cause: str | None
    candidates: tuple[Candidate, ...]
    suggestion: Suggestion


def examine(name: str, observer: Observer, snd_correction: float) -> LayerReport:
    layer, width = observer.layer, observer.width
    _, mean, (covariance,) = observer.moments[False]
    variance = np.diag(covariance) + layer.epsilon
    groups, whitening, moving_variance = _inference(layer, width)

    before = _spectrum_of(covariance)
    whitened = _transformed(groups, whitening, covariance)
    if moving_variance is None:
        # Only G was averaged, so compare the output's variance with what the right G would give.
        settings, blocks = layer._settings, _blocks(groups, covariance)
        _, right, _ = _matrices.forward(
            _xp, settings.kernel, groups, blocks, settings.epsilon, settings.iterations
        )
        shift = _apart(np.trace(whitened), np.trace(_transformed(groups, right, covariance)))
    else:
        shift = _apart(variance.sum(), moving_variance.sum())
    noisy = observer.moments.get(True, observer.moments[False]).covariance
    dropout_shift = _apart(variance.sum(), np.einsum("gii->", noisy) + width * layer.epsilon)
    cause = "dropout" if dropout_shift > _DROPOUT_LIMIT else "statistics"
    moved = mean - to_numpy(layer.moving_mean)[:width]

    candidates = tuple(
        _candidate(*key, np.stack(outputs), snd_correction)
        for key, outputs in observer.outputs.items()
    )
    samples = float(np.mean(observer.samples))
    standardized = _spectrum_of(covariance / np.sqrt(np.outer(variance, variance)))
    return LayerReport(
        name=name,
        method=getattr(layer, "method", "bn"),
        group_size=groups.size,
        features=observer.features,
        samples=samples,
        samples_per_feature=samples / observer.features,
        rank=len(before),
        condition_before=_condition(before),
        condition_after=_condition(_spectrum_of(whitened)[: len(before)]),
        variance_shift=shift,
        mean_shift=float(np.sqrt(np.sum(moved**2) / max(variance.sum(), 1e-300))),
        dropout_shift=dropout_shift,
        shift_cause=cause if shift > SHIFT_LIMIT else None,
        candidates=candidates,
        suggestion=advice.suggest(candidates, _condition(standardized)),
    )


def _inference(layer: Any, width: int) -> tuple[Groups, NDArray[Any], NDArray[Any] | None]:
    """The groups and G that the layer infers with, and its moving variance plus ε if it has one."""
    if not isinstance(layer, BatchWhitening):
        variance = to_numpy(layer.moving_variance)[:width].astype(np.float64) + layer.epsilon
        return Groups(width, 1), variance[:, None, None] ** -0.5, variance
    matrix = to_numpy(layer._moving_matrix).astype(np.float64)
    groups = Groups(width, matrix.shape[-1])
    matrix = matrix[: groups.count]
    whitening = _running.estimated_whitening(_xp, layer._settings, groups, matrix)
    variance = groups.unstack(_xp, _xp.diagonal(matrix))
    return groups, whitening, variance if layer.estimate == "covariance" else None


def _blocks(groups: Groups, covariance: NDArray[Any]) -> Any:
    return groups.from_block_diagonal(_xp, covariance[None], Groups(*covariance.shape))


def _transformed(groups: Groups, whitening: NDArray[Any], covariance: NDArray[Any]) -> Any:
    """``G Σ Gᵀ``."""
    return groups.apply(_xp, whitening, groups.apply(_xp, whitening, covariance).T)


def _spectrum_of(covariance: NDArray[Any]) -> NDArray[Any]:
    values = _spectrum.eigenvalues(_xp, covariance, float(np.finfo(np.float32).eps))
    return np.asarray(values[values > 0])


def _condition(positive: NDArray[Any]) -> float:
    return float(positive[0] / positive[-1]) if len(positive) else 1.0


def _apart(a: float, b: float) -> float:
    """``max(a / b, b / a)``, kept finite for JSON."""
    return float(max(a, b, 1e-30) / max(min(a, b), 1e-30))


def _candidate(method: str, group_size: int, outputs: NDArray[Any], correction: float) -> Candidate:
    disturbance = _snd.summarize(_xp, outputs, np.zeros(0, np.intp))
    # Distances from the mean of few batches are short by the usual factor.
    snd = disturbance.snd * correction * (len(outputs) / (len(outputs) - 1)) ** 0.5
    return Candidate(method, group_size, snd, snd / disturbance.scale if snd else 0.0)
