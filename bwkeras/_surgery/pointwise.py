"""Stock Keras layers that do by themselves what one of ours does at inference."""

import string
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops
from numpy.typing import NDArray

from bwkeras._backends import keras_private, output_dtype, statistics_dtype
from bwkeras._inspect.layers import to_numpy
from bwkeras._inspect.norms import KerasNorm, fitted_map
from bwkeras.layers import BatchWhitening, PatchWhitening
from bwref.internal import MAX_ENTRIES, Affine, Convolution, Layout, namespace_of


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


# On TensorFlow these versions guess a bias's axis from its length, and prefer the last one. The
# backend is not asked, since a frozen model may be served on another.
MISPLACES_BIASES = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)

_NARROW = 16
"""Up to this many features, one full matrix costs less than cutting it into its blocks."""

_MAX_CANCELLATION = 64
"""If the mean alone may give outputs beyond this, a bias would cancel it with too few digits left.

Then the mean is subtracted before the product.
"""


def pointwise(mapping: LayerMap, *, masked: bool, given_mask: bool) -> list[keras.Layer]:
    """The map as a few layers in a row, with their weights. The last has the old layer's name.

    Like the old layer they compute in float32 at least, and narrow only the result. With
    ``given_mask``, one of them takes a ``mask`` argument and passes it on.
    """
    layer, affine, rank, given, result = mapping
    is_diagonal = affine.block == 1 and isinstance(layer, BatchWhitening)
    # Cutting the features into groups takes a reshape, which would drop a mask.
    in_blocks = affine.block < given.features and given.features > _NARROW and not masked
    entries = given.features * max(given.features, result.features)
    if not (is_diagonal or in_blocks) and entries > MAX_ENTRIES:
        raise ValueError(
            f"{layer.name!r} follows no layer that it can be folded into, and with "
            f"{given.features:,} features a matrix of its own would have more than {MAX_ENTRIES:,} "
            "entries. Use `model.export`, which needs no `freeze`."
        )

    shape = given.replaced(_common_shape(layer, rank), given.shape)
    common = {"dtype": statistics_dtype(layer), "trainable": layer.trainable}
    chain, center = [], np.zeros(given.features)
    if affine.gain(affine.center) > _MAX_CANCELLATION:
        center = affine.center.astype(common["dtype"])
        axes, mean = tuple(given.axes(rank)), center.reshape(given.shape)
        chain.append(layers.Normalization(axes, mean, np.ones_like(mean), dtype=common["dtype"]))
    bias = affine.at(center)

    if is_diagonal:
        chain.append(_scale_and_shift(layer.axis, affine.blocks(1)[0], bias, shape, common))
    elif in_blocks:
        chain.append(_block_diagonal(mapping, bias, shape, common))
    else:
        chain += _dense(mapping, bias, shape, common)
    if given_mask and not isinstance(chain[-1], layers.BatchNormalization):
        chain.append(_scale_and_shift(layer.axis, np.ones_like(bias), 0 * bias, shape, common))
    return finished(chain, layer, layer.name)


def finished(chain: list[keras.Layer], layer: keras.Layer, name: str) -> list[keras.Layer]:
    """The chain with the output dtype of ``layer``, and with names, of which this is the last."""
    if output_dtype(layer) != chain[-1].compute_dtype:
        chain.append(layers.Activation("linear", dtype=layer.dtype_policy))
    for number, each in enumerate(chain, 1):
        each.name = name if number == len(chain) else f"{name}_part{number}"
    return chain


def _dense(
    mapping: LayerMap, bias: NDArray[Any], shape: Any, common: dict[str, Any]
) -> list[keras.Layer]:
    matrix = mapping.affine.blocks(mapping.given.features)
    if (axis := ambiguous_axis(mapping)) is None:
        return [_built(_mixer(mapping, common), shape, [matrix, bias])]
    mixer = _built(_mixer(mapping, common, with_bias=False), shape, [matrix])
    shape = mapping.given.replaced(shape, mapping.result.shape)
    return [mixer, _scale_and_shift(axis, np.ones_like(bias), bias, shape, common)]


def _block_diagonal(
    mapping: LayerMap, bias: NDArray[Any], shape: Any, common: dict[str, Any]
) -> keras.Model:
    """One product for all the full groups, and a Dense for a smaller last one."""
    size, features = mapping.affine.block, mapping.given.features
    axis = mapping.layer.axis % mapping.rank
    count, last = divmod(features, size)
    rows = mapping.affine.blocks(size)
    blocks = rows[:, : count * size].reshape(size, count, size).swapaxes(0, 1)

    inputs = keras.Input(batch_shape=shape, dtype=common["dtype"])
    x = inputs if axis == mapping.rank - 1 else ops.moveaxis(inputs, axis, -1)
    full, positions = x[..., : count * size] if last else x, x.shape[1:-1]
    known = None not in positions  # A reshape can work out only one length.
    if known:
        grouped = ops.reshape(full, (-1, *positions, count, size))
    else:
        grouped = ops.stack(ops.split(full, count, axis=-1), axis=-2)
    others = string.ascii_lowercase[: mapping.rank - 1]
    mixer = layers.EinsumDense(
        f"{others}xy,xyz->{others}xz", (*positions, count, size), bias_axes="xz", **common
    )
    y = _built(mixer, grouped.shape, [blocks, bias[: count * size]])(grouped)
    if known:
        y = ops.reshape(y, (-1, *positions, count * size))
    else:
        y = ops.concatenate(ops.unstack(y, count, axis=-2), axis=-1)
    if last:
        weights = [rows[:last, -last:], bias[-last:]]
        ragged = _built(layers.Dense(last, **common), (None, last), weights)
        y = ops.concatenate([y, ragged(x[..., -last:])], axis=-1)
    return keras.Model(inputs, y if axis == mapping.rank - 1 else ops.moveaxis(y, -1, axis))


def _built(layer: keras.Layer, shape: Any, weights: list[NDArray[Any]]) -> keras.Layer:
    layer.build(tuple(shape))
    layer.set_weights([x.reshape(w.shape) for x, w in zip(weights, layer.weights, strict=True)])
    return layer


def _common_shape(layer: keras.Layer, rank: int) -> list[int | None]:
    """The lengths that all its inputs share: Keras 3.12's EinsumDense keeps its built shape."""
    shapes = [node.inputs[0].shape for node in keras_private.calls_of(layer)]
    lengths = [{shape[axis] for shape in shapes if len(shape) == rank} for axis in range(1, rank)]
    return [None, *(each.pop() if len(each) == 1 else None for each in lengths)]


def ambiguous_axis(mapping: LayerMap) -> int | None:
    """The output's axis that its bias runs along, if this Keras could take it for another."""
    result = mapping.result
    long = [k - len(result.shape) - result.trailing for k, n in enumerate(result.shape) if n > 1]
    return long[0] if MISPLACES_BIASES and len(long) == 1 and long != [-1] else None


def _scale_and_shift(
    axis: int, scale: NDArray[Any], shift: NDArray[Any], shape: Any, common: dict[str, Any]
) -> keras.Layer:
    # With this variance and ε it divides by 1. Frozen, it never uses a batch's statistics.
    layer = layers.BatchNormalization(axis, epsilon=0.5, **{**common, "trainable": False})
    return _built(layer, shape, [scale, shift, np.zeros_like(shift), np.full_like(shift, 0.5)])


def _mixer(mapping: LayerMap, common: dict[str, Any], *, with_bias: bool = True) -> keras.Layer:
    given, result = mapping.given, mapping.result
    if len(given.shape) == len(result.shape) == 1 and not given.trailing:
        return layers.Dense(result.features, **common)
    # Not a convolution: on TensorFlow, one with channels first cannot be exported to ONNX.
    axes = given.axes(mapping.rank)
    before, old = (
        string.ascii_lowercase[: axes.start],
        string.ascii_lowercase[axes.start : axes.stop],
    )
    new = string.ascii_lowercase[-len(result.shape) :]
    # Keras carries the input's lengths over to the output only for axes behind an ellipsis.
    if given.trailing:
        equation = f"{before}{old}...,{old}{new}->{before}{new}..."
        shape = (*[None] * (axes.start - 1), *result.shape)
    else:
        equation, shape = f"...{old},{old}{new}->...{new}", result.shape
    return layers.EinsumDense(equation, shape, bias_axes=new if with_bias else None, **common)


def can_merge_patches(layer: Any, follower: Any) -> bool:
    """Whether these are a `PatchWhitening` and a convolution that together are one convolution."""
    return (
        isinstance(layer, PatchWhitening)
        and type(follower) is layers.Conv2D
        and (follower.padding == "valid" or follower.kernel_size == (1, 1))
        and (layer.padding == "valid" or follower.kernel_size == follower.strides == (1, 1))
        and follower.groups == 1
        and follower.data_format == layer.data_format
        and not (follower.quantization_mode or _must_move_channels(layer))
    )


def patch_convolution(layer: PatchWhitening, name: str, follower: Any = None) -> list[keras.Layer]:
    """A few layers in a row, in float32 at least. The last has this name."""
    (center, kernel, bias, count), dtype = layer.get_weights(), statistics_dtype(layer)
    if not count:
        raise ValueError(f"The layer {layer.name!r} has no statistics yet. Call `adapt(data)`.")
    whole = Convolution(kernel, bias, layer.strides)
    if follower:
        bias = to_numpy(follower.bias) if follower.use_bias else np.zeros(follower.filters)
        second = Convolution(to_numpy(follower.kernel), bias, follower.strides)
        whole = whole.then(second, follower.dilation_rate)

    data_format = "channels_last" if _must_move_channels(layer) else layer.data_format
    axis = 1 if data_format == "channels_first" else 3
    stock = layers.Conv2D(
        len(whole.bias),
        whole.kernel.shape[:2],
        whole.strides,
        layer.padding,
        data_format=data_format,
        activation=follower.activation if follower else None,
        kernel_initializer="zeros",  # JAX is slow to draw random ones.
        trainable=False,
        dtype=dtype,
    )
    stock.build([len(center) if each == axis else None for each in range(4)])
    stock.set_weights([whole.kernel, whole.bias])
    chain = [layers.Normalization(axis, center, np.ones_like(center), dtype=dtype), stock]
    if _must_move_channels(layer):
        there, back = (layers.Permute(order, dtype=dtype) for order in ((2, 3, 1), (3, 1, 2)))
        chain = [there, *chain, back]
    return finished(chain, follower or layer, name)


def _must_move_channels(layer: PatchWhitening) -> bool:
    return MISPLACES_BIASES and layer.data_format == "channels_first"
