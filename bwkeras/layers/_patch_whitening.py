"""The PatchWhitening layer: Keras state and configuration around bwref's `Patches`."""

from collections.abc import Sequence
from typing import Any

import keras

from bwkeras._backends import streams
from bwkeras.layers._fitted import FittedLayer
from bwref.internal import (
    Array,
    Namespace,
    Patches,
    check_choice,
    check_count,
    check_pair,
    published_as,
)


@published_as("bwkeras.layers.patch_whitening")
@keras.saving.register_keras_serializable(package="bwkeras")
class PatchWhitening(FittedLayer):
    """A fixed first convolution, which decorrelates the patches of the adapted images.

    It gives a channel for each value in a patch. Like `Whitening`, it does not train: call `adapt`
    or load weights before you call it on data. It computes in float32 under mixed precision, and
    also runs in a ``tf.data`` pipeline, on batches or on single images.

    Args:
        kernel_size: The height and width of a patch, as one integer or a pair.
        strides: The step from one patch to the next, likewise.
        padding: ``"valid"`` or ``"same"``, as for ``Conv2D``. It pads with each channel's mean.
        method: As for `bwref.fit_whitening`. The default ignores the channels' units.
            ``"pca-cor"`` gives one output for each principal component of the patches.
        shrinkage: The ridge, as a share of the mean variance. No gain exceeds standardizing's
            by more than ``1 / √shrinkage``, so noise, or a direction that the images lack, is
            hardly amplified. Near 0 the outputs are fully white, and far more fragile.
        data_format: ``"channels_last"`` or ``"channels_first"``. The default is Keras's.
        channels: The number of channels in an image. By default it is taken from the data.
        **kwargs: The arguments of every layer, such as ``name`` and ``dtype``.

    Example:
        >>> images = np.random.default_rng(0).random((100, 8, 8, 3)).cumsum(axis=1)
        >>> layer = PatchWhitening(2, shrinkage=1e-4)
        >>> layer.adapt(images)
        >>> y = keras.ops.convert_to_numpy(layer(images))
        >>> y.shape, np.allclose(np.cov(y.reshape(-1, 12).T), np.eye(12), atol=0.05)
        ((100, 7, 7, 12), True)
    """

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        *,
        method: str = "zca-cor",
        shrinkage: float = 0.1,
        data_format: str | None = None,
        channels: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        data_format = keras.config.image_data_format() if data_format is None else data_format
        check_choice("data_format", data_format, ("channels_last", "channels_first"))
        self.data_format, is_first = data_format, data_format == "channels_first"
        self.kernel_size = check_pair("kernel_size", kernel_size)
        self.strides = check_pair("strides", strides)
        padding = padding.lower() if isinstance(padding, str) else padding
        self.padding = check_choice("padding", padding, ("valid", "same"))
        self._patches = Patches(
            self.kernel_size, self.strides, self.padding, method, shrinkage, is_first
        )
        self.channels: int | None = None
        if channels is not None:
            self._ensure_weights(check_count("channels", channels, 1))

    def adapt(self, data: Any) -> None:
        """Fit to every patch of ``data``, in one pass and bounded memory.

        If the data are refused, the layer stays as it was.

        Args:
            data: Images as the layer will get them: an array, a tensor or a memmap; or batches
                from a ``tf.data.Dataset``, a ``keras.utils.PyDataset`` or any iterable. Labels and
                sample weights in a batch are ignored.
        """
        if not (hasattr(data, "shape") or isinstance(data, tuple)):
            data = streams.read(data, example_rank=3).batches
        transform = self._patches.fit(data, self.channels)
        center, *others = self._patches.values(transform)
        self._ensure_weights(len(center))
        self._set_statistics([center, *others], transform.count)

    def _ensure_weights(self, channels: int) -> None:
        if self.channels is None:
            self._add_statistics(self._patches.shapes(channels))
            self.channels = channels

    def build(self, input_shape: Sequence[int | None]) -> None:
        if self.channels is None:
            self._ensure_weights(self._patches.channels("inputs", input_shape, None))

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        channels = self._patches.channels("inputs", input_shape, self.channels)
        return self._patches.output_shape(input_shape, channels)

    def _map(self, xp: Namespace, x: Array, weights: Sequence[Array]) -> Array:
        return self._patches.apply(xp, x, weights)

    def _white_rows(self, shape: Sequence[int], y: Any) -> tuple[Any, bool]:
        return self._patches.inner_rows(y), True

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "padding": self.padding,
            "method": self._patches.method,
            "shrinkage": self._patches.shrinkage,
            "data_format": self.data_format,
            "channels": self.channels,
        }
