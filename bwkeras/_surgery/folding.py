"""Merging a whitening layer into the Dense or convolution before it."""

from typing import Any

import keras
from keras import layers

from bwkeras._backends import output_dtype
from bwkeras._inspect.layers import to_numpy
from bwkeras._surgery.copying import blank_copy
from bwkeras._surgery.graph import LayerCall
from bwkeras._surgery.pointwise import LayerMap, ambiguous_axis
from bwkeras.layers import Uout

_PLAIN = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_LINEAR = (*_PLAIN, *_TRANSPOSED, *_SEPARABLE, *_DEPTHWISE)
_NOISE = (
    *(layers.Dropout, layers.AlphaDropout, layers.GaussianDropout, Uout),
    *(layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D),
    layers.GaussianNoise,
)


def maker(call: LayerCall, *, noisy: bool) -> tuple[LayerCall | None, list[LayerCall]]:
    """The call whose output reaches this one, and only this one, unchanged at inference.

    With it come the idle calls between the two. If ``noisy``, dropout may run at inference too.
    """
    source, between = call.source, []
    while source and _is_idle(source.layer, call.layer, noisy):
        between.append(source)
        source = source.source
    return source, between


def _is_idle(layer: Any, reader: Any, noisy: bool) -> bool:
    if type(layer) is layers.Activation:
        idle = layer.activation is keras.activations.linear
    else:
        idle = type(layer) is layers.Identity or (type(layer) in _NOISE and not noisy)
    return bool(idle and layer.compute_dtype == output_dtype(reader))


def can_fold(layer: Any, after: LayerMap) -> bool:
    """Whether ``layer`` followed by this map is again a layer of its kind."""
    # A subclass may compute anything.
    if type(layer) not in _LINEAR or layer.activation is not keras.activations.linear:
        return False
    if layer.quantization_mode or layer.compute_dtype != output_dtype(after.layer):
        return False
    channels_first = getattr(layer, "data_format", None) == "channels_first"
    if list(after.given.axes(after.rank)) != [1 if channels_first else after.rank - 1]:
        return False
    if ambiguous_axis(after) is not None:
        return False
    if after.result != after.given:
        return isinstance(layer, layers.Dense) and len(after.result.shape) == 1
    # A depthwise convolution has a group for each input channel.
    groups = (
        layer.kernel.shape[-2] if isinstance(layer, _DEPTHWISE) else getattr(layer, "groups", 1)
    )
    return after.affine.folds_into(groups)


def folded(layer: Any, after: LayerMap, name: str, *, use_bias: bool = True) -> keras.Layer:
    """The layer that `can_fold` promises, built and with its weights.

    It can do without a bias only if the layer has none, and the map no shift.
    """
    affine = after.affine
    if isinstance(layer, _SEPARABLE):
        kernels = [to_numpy(layer.depthwise_kernel), affine.fold(to_numpy(layer.pointwise_kernel))]
    elif isinstance(layer, _DEPTHWISE):  # Its last two axes together are the outputs.
        kernel = to_numpy(layer.kernel)
        kernels = [affine.fold(kernel.reshape(-1, affine.features)).reshape(kernel.shape)]
    else:  # A LoRA update is a part of `kernel`.
        kernels = [
            affine.fold(to_numpy(layer.kernel), -2 if isinstance(layer, _TRANSPOSED) else -1)
        ]
    bias = affine.at(to_numpy(layer.bias) if layer.use_bias else 0)

    changes: dict[str, Any] = {"lora_rank": None} if getattr(layer, "lora_enabled", False) else {}
    if isinstance(layer, layers.Dense):
        changes["units"] = after.result.features
    new = blank_copy(layer, name=name, use_bias=use_bias, **changes)
    new.build_from_config(layer.get_build_config())
    new.set_weights([*kernels, bias] if use_bias else kernels)
    for own, old in zip(new.weights, layer.weights, strict=False):
        if own.name == old.name and "lora_rank" not in changes:
            own.trainable = old.trainable
    return new
