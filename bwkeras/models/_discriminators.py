"""The paper's two discriminators, which have spectral normalization and no batch statistics."""

from collections.abc import Sequence

import keras
from keras import layers

from bwkeras.models._parts import CHANNELS_LAST, Parts, Tensor
from bwkeras.models._spectral import SpectralLinear
from bwref.internal import check_choice, check_count, refuse


def discriminator(
    image_shape: Sequence[int],
    *,
    architecture: str = "dcgan",
    width: int | None = None,
    num_classes: int | None = None,
    seed: int | None = None,
) -> keras.Model:
    """Build a network from images to one logit each, of shape (batch, 1).

    It has its own spectral normalization. The gradient of Keras's ``SpectralNormalization`` leaves
    out the norm's derivative on TensorFlow and PyTorch, but not on JAX, so it would train
    differently by backend.

    Args:
        image_shape: (height, width, channels).
        architecture: ``"dcgan"`` is seven convolutions, from an eighth of ``width`` to all of it.
            ``"resnet"`` is four blocks of ``width``, and a sum over positions.
        width: By default 256 for ``"dcgan"`` and 128 for ``"resnet"``.
        num_classes: If given, the inputs are ``[images, labels]``, and the logit gains the product
            of the last features with an embedding of the label (Miyato and Koyama, 2018).
        seed: Fixes the initial weights.

    Example:
        >>> discriminator((32, 32, 3), width=16).output_shape
        (None, 1)
    """
    dcgan = check_choice("architecture", architecture, ("dcgan", "resnet")) == "dcgan"
    if len(image_shape) != 3:
        raise refuse("image_shape", image_shape, "(height, width, channels)")
    width = (256 if dcgan else 128) if width is None else check_count("width", width, 8)
    parts, inputs = Parts(seed), keras.Input(tuple(image_shape), name="images")
    features = (_dcgan if dcgan else _resnet)(inputs, width, parts)

    exact = {"dtype": keras.config.dtype_policy().variable_dtype}
    logit = SpectralLinear(1, kernel_initializer=parts.glorot(), **exact)(features)
    if num_classes is not None:
        labels = keras.Input((), dtype="int32", name="labels")
        each = SpectralLinear(
            num_classes, use_bias=False, kernel_initializer=parts.glorot(), **exact
        )(features)
        own = each * keras.ops.one_hot(labels, num_classes, **exact)
        inputs, logit = [inputs, labels], logit + keras.ops.sum(own, axis=1, keepdims=True)
    return keras.Model(inputs, logit, name="discriminator")


def _dcgan(x: Tensor, width: int, parts: Parts) -> Tensor:
    for index, share in enumerate((8, 4, 4, 2, 2, 1, 1)):
        size, strides = (4, 2) if index % 2 else (3, 1)
        x = SpectralLinear(width // share, size, strides, kernel_initializer=parts.glorot())(x)
        x = layers.LeakyReLU(0.1)(x)
    return layers.Flatten(**CHANNELS_LAST)(x)


def _resnet(x: Tensor, width: int, parts: Parts) -> Tensor:
    def convolve(x: Tensor, size: int) -> Tensor:
        return SpectralLinear(width, size, kernel_initializer=parts.glorot())(x)

    def halve(x: Tensor) -> Tensor:
        return layers.AveragePooling2D(2, **CHANNELS_LAST)(x)

    for block in range(4):
        y = convolve(layers.ReLU()(x) if block else x, 3)  # A ReLU would cut off half the image.
        y = convolve(layers.ReLU()(y), 3)
        x = layers.Add()([convolve(halve(x), 1), halve(y)] if block < 2 else [x, y])
    return keras.ops.sum(layers.ReLU()(x), axis=(1, 2))
