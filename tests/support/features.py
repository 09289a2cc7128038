"""`feature_oracle` for Keras layers."""

from functools import partial

import keras

from bwkeras.layers import BatchWhitening
from tests.support import feature_oracle

NORMS = feature_oracle.NORMS
check = partial(feature_oracle.check, to_numpy=keras.ops.convert_to_numpy)


def build(norm, estimate="covariance", **arguments):
    """``BatchNormalization`` as the control, or the layer with a method, holding X's statistics."""
    if norm == "control":
        layer = keras.layers.BatchNormalization(momentum=0)
    else:
        layer = BatchWhitening(
            momentum=0, method=norm, iterations=2, estimate=estimate, **arguments
        )
    layer.build((None, 4))
    statistics = feature_oracle.statistics(norm, estimate)
    for variable, value in zip(layer.weights[2:4], statistics, strict=True):
        variable.assign(value)
    return layer
