"""The paper's two generators. Only they are whitened."""

from collections.abc import Sequence

import keras
from keras import layers

from bwkeras.layers import ConditionalColoring
from bwkeras.models._parts import CHANNELS_LAST, NormFactory, Parts, Tensor
from bwref.internal import check_choice, check_count, refuse


def generator(
    image_shape: Sequence[int],
    norm: NormFactory,
    *,
    architecture: str = "dcgan",
    width: int = 256,
    latent_size: int = 128,
    num_classes: int | None = None,
    seed: int | None = None,
) -> keras.Model:
    """Build a network from noise (batch, ``latent_size``) to images in [−1, 1].

    A dense layer makes a map an eighth of the image's size, three stages double it, and a norm, a
    ReLU and a 3×3 convolution end it.

    Args:
        image_shape: (height, width, channels), with sides that are multiples of 8.
        norm: Returns a new normalization layer on each call.
        architecture: A ``"dcgan"`` stage is a norm, a ReLU and a 4×4 transposed convolution, to
            ``width``, a half and a quarter of it. A ``"resnet"`` stage is a pre-activation block.
        width: The channels of the first map.
        latent_size: The length of a noise vector.
        num_classes: If given, the inputs are ``[noise, labels]``, and a `ConditionalColoring`
            follows each norm, which then needs no recovery of its own.
        seed: Fixes the initial weights, whatever the norm.

    Example:
        >>> from bwkeras.layers import BatchWhitening
        >>> generator((32, 32, 3), BatchWhitening, width=16).output_shape
        (None, 32, 32, 3)
    """
    check_choice("architecture", architecture, ("dcgan", "resnet"))
    if len(image_shape) != 3 or not all(side > 0 and side % 8 == 0 for side in image_shape[:2]):
        allowed = "(height, width, channels), with sides that are multiples of 8"
        raise refuse("image_shape", image_shape, allowed)
    width, parts = check_count("width", width, 4), Parts(seed)
    noise = keras.Input((latent_size,), name="noise")
    labels = None if num_classes is None else keras.Input((), dtype="int32", name="labels")

    def activate(x: Tensor) -> Tensor:
        x = norm()(x)
        if num_classes is not None:
            x = ConditionalColoring(num_classes)([x, labels])
        return layers.ReLU()(x)

    def convolve(x: Tensor, filters: int, size: int) -> Tensor:
        start = parts.glorot()
        return layers.Conv2D(filters, size, 1, "same", kernel_initializer=start, **CHANNELS_LAST)(x)

    def up_block(x: Tensor) -> Tensor:
        y = convolve(layers.UpSampling2D(**CHANNELS_LAST)(activate(x)), width, 3)
        y = convolve(activate(y), width, 3)
        return layers.Add()([layers.UpSampling2D(**CHANNELS_LAST)(convolve(x, width, 1)), y])

    rows, columns = image_shape[0] // 8, image_shape[1] // 8
    x = layers.Dense(rows * columns * width, kernel_initializer=parts.glorot())(noise)
    x = layers.Reshape((rows, columns, width))(x)
    for stage in range(3):
        if architecture == "resnet":
            x = up_block(x)
        else:
            settings = {"kernel_initializer": parts.glorot(), **CHANNELS_LAST}
            x = layers.Conv2DTranspose(width >> stage, 4, 2, "same", **settings)(activate(x))
    tanh = layers.Activation("tanh", dtype=keras.config.dtype_policy().variable_dtype)
    images = tanh(convolve(activate(x), image_shape[2], 3))
    return keras.Model(noise if labels is None else [noise, labels], images, name="generator")
