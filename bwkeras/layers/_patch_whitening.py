"""The PatchWhitening layer: Keras state and configuration around bwref's `Patches`."""

from collections.abc import Sequence
from typing import Any

import keras

from bwkeras._backends import streams
from bwkeras.layers._fitted import FittedLayer
from bwref.internal import Array, Namespace, Patches, check_choice, check_count


@keras.saving.register_keras_serializable(package="bwkeras")
class PatchWhitening(FittedLayer):
    """A fixed first convolution, which decorrelates the patches of the adapted images.

    It adds no padding, and gives ``kernel_size² · channels`` channels. Like `Whitening`, it does
    not train: call `adapt` or load weights before you call it on data. It computes in float32 under
    mixed precision, and also runs in a ``tf.data`` pipeline.

    Args:
        kernel_size: The height and width of a patch.
        strides: The step from one patch to the next, as one integer.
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
        kernel_size: int,
        strides: int = 1,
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
        strides, is_first = check_count("strides", strides, 1), data_format == "channels_first"
        self._patches = Patches(kernel_size, strides, method, shrinkage, is_first)
        self.data_format = data_format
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
        self._ensure_weights(self._patches.channels("inputs", input_shape, self.channels))

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        self._patches.channels("inputs", input_shape, self.channels)
        return self._patches.output_shape(input_shape)

    def _map(self, xp: Namespace, x: Array, weights: Sequence[Array]) -> Array:
        return self._patches.apply(xp, x, weights)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kernel_size": self._patches.size,
            "strides": self._patches.stride,
            "method": self._patches.method,
            "shrinkage": self._patches.shrinkage,
            "data_format": self.data_format,
            "channels": self.channels,
        }
