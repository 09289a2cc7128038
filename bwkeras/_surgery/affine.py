"""What a whitening layer is at inference: a map ``x -> x A + b``, here in float64."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwkeras._model_layers import to_numpy
from bwkeras.layers import BatchWhitening
from bwref._algorithm import Algorithm
from bwref._fitted.layout import Layout
from bwref._namespaces import namespace_of


class Affine(ABC):
    """The map of ``layer`` on inputs with ``rank`` axes.

    Attributes:
        given: Where the features are in the input.
        result: Where they are in the output.
        block: A is block diagonal, with blocks this wide.
    """

    layer: Any
    rank: int
    given: Layout
    result: Layout
    block: int

    @staticmethod
    def of(layer: Any) -> "Affine":
        return _Batch(layer) if isinstance(layer, BatchWhitening) else _Fitted(layer)

    def linear(self, rows: NDArray[Any]) -> NDArray[Any]:
        """``rows A``."""
        return self._apply(rows.astype(np.float64), shifted=False)

    def at(self, point: NDArray[Any]) -> NDArray[Any]:
        """``point A + b``."""
        return self._apply(point[None].astype(np.float64), shifted=True).ravel()

    @abstractmethod
    def _apply(self, rows: NDArray[Any], *, shifted: bool) -> NDArray[Any]: ...


class _Batch(Affine):
    def __init__(self, layer: Any) -> None:
        self.layer, self.rank = layer, layer.input_spec.ndim
        features = layer._groups.features
        self.given = self.result = Layout((features,), self.rank - 1 - layer.axis % self.rank)
        self.block = features if layer._colors else layer._groups.size
        self._mean, self._whitening = (part.astype(np.float64) for part in layer._estimates())
        self._gamma, self._beta = (
            None if weight is None else to_numpy(weight).astype(np.float64)
            for weight in (layer.gamma, layer.beta)
        )

    def _apply(self, rows: NDArray[Any], *, shifted: bool) -> NDArray[Any]:
        mean, beta = (self._mean, self._beta) if shifted else (0 * self._mean, None)
        settings = replace(self.layer._settings, axis=-1)
        algorithm = Algorithm(namespace_of(rows), settings, rows, coloring=self.layer._colors)
        return np.asarray(algorithm.infer(rows, mean, self._whitening, self._gamma, beta))


class _Fitted(Affine):
    def __init__(self, layer: Any) -> None:
        layer._require_adapted()
        shape = layer.get_build_config()["input_shape"]
        self.layer, self.rank = layer, len(shape)
        self.given, self.result = layer._form.layouts(shape, layer.feature_shape)
        self.block = self.given.features
        self._mean, *self._map = (to_numpy(w).astype(np.float64) for w in layer._statistics)

    def _apply(self, rows: NDArray[Any], *, shifted: bool) -> NDArray[Any]:
        flat = Layout((self.given.features,)), Layout((self.result.features,))
        weights = [self._mean if shifted else 0 * self._mean, *self._map]
        return np.asarray(self.layer._form.apply(namespace_of(rows), rows, weights, flat))
