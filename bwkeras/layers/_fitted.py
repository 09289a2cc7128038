"""What the layers that are adapted to a data set share: weights that must be set before use."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._backends import backend, keras_private, output_dtype, statistics_dtype
from bwkeras.layers import _exporting, _inputs
from bwref.internal import Array, Namespace, namespace_of


class _Count(keras.Variable):
    """Remembers whether it is set, since its value cannot be read while JAX traces a model.

    Loading and ``set_weights`` assign to a layer's variables without telling the layer.
    """

    is_set = False

    def assign(self, value: Any) -> Any:
        result = super().assign(value)
        self.is_set = bool(keras.ops.convert_to_numpy(value) > 0)
        return result


class FittedLayer(keras.layers.Layer):
    """A fixed map, whose weights and arithmetic stay in float32 or wider."""

    def __init__(self, **kwargs: Any) -> None:
        # Whitening amplifies rounding errors, so inputs must not be narrowed to half precision.
        super().__init__(**{**kwargs, "autocast": False})

    @property
    def compute_dtype(self) -> str:
        """The dtype of the arithmetic. Only the output has that of the layer's policy.

        A Sequential model without an input rounds its data to this dtype of its first layer.
        """
        return statistics_dtype(self)

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        shape, ragged = self.compute_output_shape(inputs.shape), inputs.ragged
        return keras.KerasTensor(shape, output_dtype(self), ragged=ragged)

    def _map(self, xp: Namespace, x: Array, weights: Sequence[Array]) -> Array:
        raise NotImplementedError

    def _white_rows(self, shape: Sequence[int], y: NDArray[Any]) -> tuple[NDArray[Any], bool]:
        """What should be white in the output for an input of ``shape``, and whether centred."""
        raise NotImplementedError

    def _add_statistics(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        settings = {"initializer": "zeros", "trainable": False, "autocast": False}
        for name, shape in shapes.items():
            # One attribute each, since tf.train.Checkpoint does not look inside a list.
            weight = self.add_weight(
                name=name, shape=shape, dtype=statistics_dtype(self), **settings
            )
            setattr(self, f"_{name}", weight)
        with keras.name_scope(self.name, caller=self):
            self._count = _Count(name="count", shape=(), dtype="float32", **settings)

    def _set_statistics(self, values: Sequence[NDArray[Any]], count: int) -> None:
        for weight, value in zip(self._statistics, values, strict=True):
            weight.assign(value.astype(weight.dtype))
        self._count.assign(np.float32(count))

    @property
    def _statistics(self) -> list[Any]:
        return [weight for weight in self.weights if weight is not self._count]

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        tf = sys.modules.get("tensorflow")
        if tf and tf.is_symbolic_tensor(inputs) and inputs.shape.rank is None:
            raise ValueError(
                f"The layer {self.name!r} must know its input's number of axes. Give "
                "`decode_image` the argument `expand_animations=False`, or use `tf.ensure_shape`."
            )
        if tf and keras.backend.backend() != "tensorflow" and _is_in_a_graph(tf, inputs):
            # A tf.data pipeline, which other backends' operations cannot enter.
            from bwkeras._backends import tensorflow

            def run() -> Any:
                self._require_adapted()
                return self._run(tensorflow, inputs, [each.numpy() for each in self._statistics])

            return tf.autograph.experimental.do_not_convert(run)()
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any) -> Any:
        # Keras infers shapes before it loads the weights.
        is_set = hasattr(self, "_count") and self._count.is_set
        if not (is_set or keras_private.is_inferring_shapes()):
            self._require_adapted()
        return self._run(backend, inputs, self._statistics)

    def _run(self, glue: Any, inputs: Any, weights: Sequence[Any]) -> Any:
        _inputs.require_dense_and_real(self, inputs)
        x, *values = (glue.tensor(value, statistics_dtype(self)) for value in (inputs, *weights))
        xp = namespace_of(x)
        # Under TF32 the product is in float64, which the formats of an export lack.
        xp = xp.without_tf32() if xp.tf32 and _exporting.is_exporting() else xp
        return glue.tensor(self._map(xp, x, values), output_dtype(self))

    def _is_adapted(self) -> bool:
        if not hasattr(self, "_count"):
            return False
        if self._count.is_set or keras.backend.backend() == "jax":
            return self._count.is_set
        # The frameworks' own checkpoints write to a variable without assigning.
        tf = sys.modules["tensorflow"] if keras.backend.backend() == "tensorflow" else None
        with tf.init_scope() if tf else nullcontext():
            return bool(np.any(self._count.numpy()))  # Empty if it was created in this very trace.

    def _require_adapted(self) -> None:
        if not self._is_adapted():
            raise RuntimeError(
                f"The layer {self.name!r} has no statistics yet. Call `adapt(data)`, or load "
                "weights. To build a model before that, call it on a `keras.Input` rather than on "
                "data."
            )


def _is_in_a_graph(tf: Any, inputs: Any) -> bool:
    return bool(tf.is_symbolic_tensor(getattr(inputs, "flat_values", inputs)))
