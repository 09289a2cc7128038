"""The Whitening layer: Keras state, configuration and shapes around a fitted transform."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import keras
import numpy as np

from bwkeras._backends import backend, keras_private, statistics_dtype, streams
from bwkeras.layers import _exporting
from bwkeras.layers._stamps import Stamp
from bwref import Moments, WhiteningTransform, fit_whitening
from bwref.internal import Form, Options, check_axes, check_count, is_array, refuse

_STAMP = Stamp("invert", (False, True))


class _Count(keras.Variable):
    """Remembers whether it is set, since its value cannot be read while JAX traces a model.

    Loading and ``set_weights`` assign to a layer's variables without telling the layer.
    """

    is_set = False

    def assign(self, value: Any) -> Any:
        result = super().assign(value)
        self.is_set = bool(keras.ops.convert_to_numpy(value) > 0)
        return result


@keras.saving.register_keras_serializable(package="bwkeras")
class Whitening(keras.layers.Layer):
    """A preprocessing layer that whitens by a data set's statistics: ``y = G (x − mean)``.

    Like ``keras.layers.Normalization``, it does not train. Its weights are set by `adapt`, by
    `from_transform` or by loading, and calling it on data before that is an error.

    The shapes of its weights do not depend on the data, so PCA's ``n_components`` must be an
    integer. Weights saved with the other ``invert`` are refused, except those in format 1. The
    layer also runs in a ``tf.data`` pipeline, on any backend.

    Args:
        method: As for `bwref.fit_whitening`, and so are ``n_components``, ``epsilon``, ``ddof``
            and ``shrinkage``. PCA gives ``n_components`` outputs, by default one per feature.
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
        invert: bool = False,
        max_rank: int | None = None,
        feature_shape: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        # Whitening amplifies rounding errors, so inputs must not be narrowed to half precision.
        super().__init__(**{**kwargs, "autocast": False})
        options = Options(method, n_components, epsilon, ddof, shrinkage)
        self._form = Form(options, check_axes(axis), bool(invert), max_rank)
        axes = self._form.axis
        self.feature_shape: tuple[int, ...] | None = None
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
        if hasattr(type(transform), "transform_"):
            transform = transform.transform_
        if not isinstance(transform, WhiteningTransform):
            raise TypeError(
                "`transform` must be a bwref.WhiteningTransform or a bwref.sklearn.Whitener. "
                f"Received: {type(transform).__name__}"
            )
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
        if not (isinstance(data, Moments) or (is_array(data) and not _is_labelled(data))):
            data = _batches(data, len(self._form.axis))
        else:
            data = _constant(data)
        transform = fit_whitening(data, axis=self._form.axis, **asdict(self._form.options))
        shape = transform.mean.shape
        if self.feature_shape not in (None, shape):
            raise ValueError(
                f"The layer has features of shape {self.feature_shape}, but `data` has {shape}"
            )
        self._assign(transform)

    def _add_weights(self, feature_shape: tuple[int, ...]) -> None:
        settings = {"initializer": "zeros", "trainable": False, "autocast": False}
        for name, shape in self._form.shapes(math.prod(feature_shape)).items():
            # One attribute each, since tf.train.Checkpoint does not look inside a list.
            weight = self.add_weight(
                name=name, shape=shape, dtype=statistics_dtype(self), **settings
            )
            setattr(self, f"_{name}", weight)
        with keras.name_scope(self.name, caller=self):
            self._count = _Count(name="count", shape=(), dtype="float32", **settings)
        self.feature_shape = feature_shape

    def _assign(self, transform: WhiteningTransform) -> None:
        values = self._form.values(transform)
        if self.feature_shape is None:
            self._add_weights(transform.mean.shape)
        for weight, value in zip(self._statistics, values, strict=True):
            weight.assign(value.astype(weight.dtype))
        self._count.assign(np.float32(transform.count))

    @property
    def _statistics(self) -> list[Any]:
        return [weight for weight in self.weights if weight is not self._count]

    def build(self, input_shape: Sequence[int | None]) -> None:
        given, _ = self._form.layouts(input_shape, self.feature_shape)
        if self.feature_shape is None:
            self._add_weights(given.shape)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        given, result = self._form.layouts(input_shape, self.feature_shape)
        return given.replaced(input_shape, result.shape)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        tf = sys.modules.get("tensorflow")
        if tf and keras.backend.backend() != "tensorflow" and tf.is_symbolic_tensor(inputs):
            # A tf.data pipeline, which other backends' operations cannot enter.
            from bwkeras._backends import tensorflow

            self._require_adapted()
            return self._run(tensorflow, inputs, [weight.numpy() for weight in self._statistics])
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any) -> Any:
        # Keras infers shapes before it loads the weights.
        is_set = self.feature_shape is not None and self._count.is_set
        if not (is_set or keras_private.is_inferring_shapes()):
            self._require_adapted()
        return self._run(backend, inputs, self._statistics)

    def _run(self, glue: Any, inputs: Any, weights: Sequence[Any]) -> Any:
        if "complex" in str(inputs.dtype):
            raise refuse("inputs.dtype", inputs.dtype, "a real type")
        layouts = self._form.layouts(tuple(inputs.shape), self.feature_shape)
        x, *values = (glue.tensor(value, statistics_dtype(self)) for value in (inputs, *weights))
        xp = glue.namespace(x)
        # Under TF32 the product is in float64, which the formats of an export lack.
        xp = xp.without_tf32() if xp.tf32 and _exporting.is_exporting() else xp
        y = self._form.apply(xp, x, values, layouts)
        return glue.tensor(y, self.compute_dtype)

    def _is_adapted(self) -> bool:
        if self.feature_shape is None or self._count.is_set or keras.backend.backend() == "jax":
            return self.feature_shape is not None and self._count.is_set
        # The frameworks' own checkpoints write to a variable without assigning.
        tf = sys.modules["tensorflow"] if keras.backend.backend() == "tensorflow" else None
        with tf.init_scope() if tf else nullcontext():
            return bool(np.any(self._count.numpy()))  # Empty if it was created in this very trace.

    def _require_adapted(self) -> None:
        if self._is_adapted():
            return
        raise RuntimeError(
            f"The layer {self.name!r} has no statistics yet. Call `adapt(data)`, load weights, or "
            "make it with `Whitening.from_transform`. To build a model before that, call it on a "
            "`keras.Input` rather than on data."
        )

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        _STAMP.write(store, self._form.invert)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(_STAMP.checked(store, self._form.invert, self.name))

    def get_config(self) -> dict[str, Any]:
        form = asdict(self._form)
        options = form.pop("options")
        return {**super().get_config(), **options, **form, "feature_shape": self.feature_shape}


def _is_labelled(batch: Any) -> bool:
    """Whether this is ``(x, y)``, which a DataLoader gives as a list, rather than rows."""
    first = batch[0] if isinstance(batch, list | tuple) and batch else None
    return isinstance(first, dict) or len(getattr(first, "shape", ())) >= 2


def _batches(data: Any, feature_axes: int) -> Iterator[Any]:
    """The inputs of each batch."""
    data = [data] if isinstance(data, tuple) else data
    for batch in streams.read(data, example_rank=feature_axes).batches:
        batch = batch[0] if _is_labelled(batch) else batch
        if isinstance(batch, dict):
            raise TypeError(f"A batch must be one array. Received: a dict of {list(batch)}")
        yield _constant(batch)


def _constant(data: Any) -> Any:
    """No one expects a gradient to flow through `adapt`, so the fit need not warn of it."""
    return data.detach() if getattr(data, "requires_grad", False) else data
