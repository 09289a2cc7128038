"""The Whitening layer: Keras state, configuration and shapes around a fitted transform."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import keras

from bwkeras._backends import streams
from bwkeras.layers import _inputs, _stored
from bwkeras.layers._fitted import FittedLayer
from bwref import Moments, WhiteningTransform, fit_whitening
from bwref.internal import (
    Array,
    Form,
    Layout,
    Namespace,
    Options,
    as_batches,
    check_axes,
    check_count,
    check_transform,
    is_array,
    is_labelled,
    namespace_of,
    published_as,
    refuse,
    without_labels,
)


@published_as("bwkeras.layers.whitening")
@keras.saving.register_keras_serializable(package="bwkeras")
class Whitening(FittedLayer):
    """A preprocessing layer that whitens by a data set's statistics: ``y = G (x − mean)``.

    Like ``keras.layers.Normalization``, it does not train. Its weights are set by `adapt`, by
    `from_transform` or by loading, and calling it on data before that is an error.

    The shapes of its weights do not depend on the data, so PCA's ``n_components`` must be an
    integer. Weights saved with the other ``invert`` are refused, except those in format 1. The
    layer also runs in a ``tf.data`` pipeline, on any backend, before or after ``batch``.

    Args:
        method: As for `bwref.fit_whitening`, and so are ``n_components``, ``epsilon``, ``ddof``,
            ``shrinkage`` and ``center``. PCA gives ``n_components`` outputs, by default one per
            feature.
        axis: The feature axis, or adjacent axes, such as ``(1, 2, 3)`` for whole images. Every
            position on the other axes is a sample.
        invert: Whether to undo the whitening instead. ``axis`` and `adapt` still refer to the
            data before whitening.
        max_rank: For ZCA, hold this many components instead of a d × d matrix. It must cover the
            samples, if they are fewer than the features, or else ``n_components``.
        feature_shape: The lengths of the feature axes. By default they are taken from the data.
        **kwargs: The arguments of every layer, such as ``name`` and ``dtype``.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(500, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> layer = Whitening("zca")
        >>> layer.adapt(x)
        >>> y = keras.ops.convert_to_numpy(layer(x))
        >>> np.allclose(y.T @ y / 500, np.eye(2), atol=1e-5)
        True
    """

    def __init__(
        self,
        method: str = "zca",
        *,
        axis: int | Sequence[int] = -1,
        n_components: int | float | None = None,
        epsilon: float = 0.0,
        ddof: int = 0,
        shrinkage: float | str | None = None,
        center: bool = True,
        invert: bool = False,
        max_rank: int | None = None,
        feature_shape: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        options = Options(method, n_components, epsilon, ddof, shrinkage, center)
        self._form = Form(options, check_axes(axis), bool(invert), max_rank)
        axes = self._form.axis
        self.feature_shape: tuple[int, ...] | None = None
        self._adapted_rank: int | None = None
        self.supports_masking = len(axes) == 1 or not options.rotates
        if feature_shape is not None:
            if not isinstance(feature_shape, list | tuple) or len(feature_shape) != len(axes):
                raise refuse("feature_shape", feature_shape, f"a length for each axis of {axes}")
            self._add_weights(tuple(check_count("feature_shape", n, 1) for n in feature_shape))

    @classmethod
    def from_transform(cls, transform: Any, **kwargs: Any) -> "Whitening":
        """A layer that applies a `bwref.WhiteningTransform` or a fitted ``Whitener``.

        Args:
            transform: Gives the weights, the method and its settings.
            **kwargs: ``invert``, ``axis``, ``feature_shape`` and the arguments of every layer. A
                transform of flattened images applies to whole ones with ``feature_shape=(28, 28)``.
        """
        transform = check_transform(transform)
        arguments = Form.arguments(transform, kwargs.pop("feature_shape", None))
        layer = cls(axis=kwargs.pop("axis", arguments.pop("axis")), **arguments, **kwargs)
        layer._assign(transform)
        return layer

    def adapt(self, data: Any) -> None:
        """Fit the layer to ``data`` in one pass. If they are refused, the layer stays as it was.

        Args:
            data: An array or tensor, a memmap or a Dask array; or batches from a
                ``tf.data.Dataset``, a ``keras.utils.PyDataset`` or any iterable. Labels and
                sample weights in a batch are ignored.
        """
        if is_array(data) and not is_labelled(data):
            data = without_labels(data)
        elif not isinstance(data, Moments):
            batches = streams.read(as_batches(data), example_rank=len(self._form.axis)).batches
            data = map(without_labels, batches)
        transform = fit_whitening(data, axis=self._form.axis, **asdict(self._form.options))
        shape = transform.mean.shape
        if self.feature_shape not in (None, shape):
            raise ValueError(
                f"The layer has features of shape {self.feature_shape}, but `data` has {shape}"
            )
        self._assign(transform)
        self._adapted_rank = self._form.rank_of(transform)

    def _layouts(self, shape: Sequence[int | None]) -> tuple[Layout, Layout]:
        """Where the features are in an input of ``shape``, and in its output."""
        is_one_example = len(shape) + 1 == self._adapted_rank
        return self._form.layouts((1, *shape) if is_one_example else shape, self.feature_shape)

    def _white_rows(self, shape: Sequence[int], y: Any) -> tuple[Any, bool]:
        rows: Any = self._layouts(shape)[1].rows(namespace_of(y), y)
        return rows[:0] if self._form.invert else rows, self._form.options.center

    def _add_weights(self, feature_shape: tuple[int, ...]) -> None:
        self._add_statistics(self._form.shapes(math.prod(feature_shape)))
        self.feature_shape = feature_shape

    def _assign(self, transform: WhiteningTransform) -> None:
        values = self._form.values(transform)
        if self.feature_shape is None:
            self._add_weights(transform.mean.shape)
        self._set_statistics(values, transform.count)

    def build(self, input_shape: Sequence[int | None]) -> None:
        given, _ = self._layouts(input_shape)
        if self.feature_shape is None:
            self._add_weights(given.shape)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        given, result = self._layouts(input_shape)
        return given.replaced(input_shape, result.shape)

    def _run(self, glue: Any, inputs: Any, weights: Sequence[Any]) -> Any:
        run = partial(super()._run, glue, weights=weights)
        if not _inputs.is_ragged(inputs):
            return run(inputs)
        given, _ = self._layouts(tuple(inputs.shape))
        return _inputs.map_ragged(run, inputs, given.axes(len(inputs.shape)).start)

    def _map(self, xp: Namespace, x: Array, weights: Sequence[Array]) -> Array:
        layouts = self._layouts(tuple(x.shape))
        return self._form.apply(xp, x, weights, layouts)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        _stored.write_settings(store, {"invert": self._form.invert})

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(_stored.without_settings(store, {"invert": self._form.invert}))

    def get_config(self) -> dict[str, Any]:
        form = asdict(self._form)
        options = form.pop("options")
        return {**super().get_config(), **options, **form, "feature_shape": self.feature_shape}
