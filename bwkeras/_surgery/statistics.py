"""A norm layer's statistics over a whole data set, pooled batch by batch."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from bwkeras import _model_inputs, _model_layers
from bwkeras._backends import backend
from bwkeras.layers import BatchWhitening
from bwref import Moments, _matrices
from bwref._algorithm import Algorithm
from bwref._moments import measure
from bwref._settings import Settings


def pool(
    model: keras.Model,
    norms: Mapping[str, Any],
    batches: _model_inputs.Batches,
    *,
    verbose: bool,
    on_behalf_of: Callable[[Any], Any] | None = None,
) -> dict[str, Moments]:
    """The moments of each norm's input, in float64, with dropout off. The model is not changed.

    Each norm goes by what it has pooled so far. That tends to what it will go by at inference, as
    a batch's own statistics do not, so later layers see the right inputs after a single pass.

    Given ``on_behalf_of``, the norms keep to their moving statistics instead, and each is measured
    in the groups of the layer that this function gives for it.
    """
    pooled: dict[str, Moments] = {}

    def observe(path: str, inputs: Any, mask: Any) -> None:
        layer = on_behalf_of(norms[path]) if on_behalf_of else norms[path]
        batch = _moments(layer, inputs, mask)
        if not np.isfinite(batch.covariance).all():
            raise ValueError(
                f"`data` must give finite activations, but the input of {path!r} holds NaN or "
                f"infinity, or overflows, in batch {number}"
            )
        if batch.count > 0:
            pooled[path] = pooled[path].merge(batch) if path in pooled else batch
        if path in pooled and not on_behalf_of:
            store(layer, pooled[path])

    progress = keras.utils.Progbar(batches.length, verbose=int(verbose), unit_name="batch")
    number = 0
    # The scope takes whatever is assigned, and drops it at the end.
    with _model_layers.intercepting(norms, observe), keras.StatelessScope():
        for number, inputs in enumerate(batches.inputs, 1):
            model(inputs, training=False)
            progress.update(number)
    if not pooled:
        raise ValueError("`data` holds no samples that reach a norm layer")
    if number != batches.length:
        progress.update(number, finalize=True)
    return pooled


def store(layer: Any, moments: Moments) -> None:
    """Set the moving statistics of a BatchNormalization or BatchWhitening layer."""
    layer.moving_mean.assign(moments.mean)
    if isinstance(layer, BatchWhitening):
        scatter, settings = _tensor(layer, moments.covariance), layer._settings
        covariance, whitening, _ = _matrices.forward(
            backend.namespace(scatter),
            settings.kernel,
            layer._groups,
            scatter,
            settings.epsilon,
            settings.iterations,
        )
        layer._moving_matrix.assign(covariance if layer.estimate == "covariance" else whitening)
        return
    variance = moments.covariance[:, 0, 0]
    layer.moving_variance.assign(variance)
    if getattr(layer, "renorm", False):
        layer.renorm_mean.assign(moments.mean)
        for deviation in (layer.moving_stddev, layer.renorm_stddev):
            deviation.assign(np.sqrt(variance + layer.epsilon))


def _tensor(layer: Any, value: Any) -> Any:
    dtype = "float64" if layer.variable_dtype == "float64" else "float32"
    return backend.tensor(value, dtype)


def _moments(layer: Any, inputs: Any, mask: Any) -> Moments:
    """Measured on the device, so that only the small matrices leave it."""
    x = _tensor(layer, inputs)
    xp = backend.namespace(x)
    settings = layer._settings if isinstance(layer, BatchWhitening) else Settings("bn", layer.axis)
    algorithm = Algorithm(xp, settings, x)
    samples = algorithm.samples
    mask = None if mask is None else samples.flatten_mask(backend.tensor(mask, "bool"))
    flat = samples.flatten(xp.constant(x))
    moments, _ = measure(samples, algorithm.groups, algorithm.products, flat, mask)
    return Moments(*(_model_layers.to_numpy(part).astype(np.float64) for part in moments))
