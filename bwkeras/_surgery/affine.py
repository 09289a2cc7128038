"""The affine map of a whitening layer at inference, and the axes that it works along."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwkeras._inspect.norms import KerasNorm, fitted_map
from bwkeras.layers import BatchWhitening
from bwref.internal import Affine, Layout, namespace_of


class LayerMap(NamedTuple):
    layer: Any
    affine: Affine
    rank: int  # of the input
    given: Layout  # where the features are in the input
    result: Layout  # and in the output


def map_of(layer: Any) -> LayerMap:
    """That of a `BatchWhitening` or a `Whitening` layer."""
    if isinstance(layer, BatchWhitening):
        affine, rank = Affine.of(KerasNorm(layer)), layer.input_spec.ndim
        layout = Layout((affine.features,), rank - 1 - layer.axis % rank)
        return LayerMap(layer, affine, rank, layout, layout)

    form, (mean, *matrices) = fitted_map(layer)
    shape = layer.get_build_config()["input_shape"]
    given, result = form.layouts(shape, layer.feature_shape)
    flat = Layout((given.features,)), Layout((result.features,))

    def multiply(rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(form.apply(namespace_of(rows), rows, [0 * mean, *matrices], flat))

    center = np.zeros(given.features) if form.invert else mean
    shift = mean if form.invert else np.zeros(result.features)
    affine = Affine(multiply, center, shift, block=given.features)
    return LayerMap(layer, affine, len(shape), given, result)
