"""The class-conditional recovery of Siarohin et al."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from bwkeras._backends import backend
from bwkeras.layers import _inputs
from bwref.internal import (
    MAX_ENTRIES,
    apply_per_example,
    check_axis,
    check_count,
    namespace_of,
    published_as,
    refuse,
)


@published_as("bwkeras.layers.conditional_coloring")
@keras.saving.register_keras_serializable(package="bwkeras")
class ConditionalColoring(keras.layers.Layer):
    """Colors each example by its class c: ``y = (W + W_c) x + β + β_c``.

    It follows a ``BatchWhitening(center=False, scale=False)``, and starts as the identity. The
    output has the shape of x.

    Args:
        num_classes: The number of classes.
        axis: The feature axis.
        num_bases: If given, each ``W_c`` is a learned mixture of this many shared matrices. For
            many classes, about their square root is enough.
        **kwargs: The arguments of every layer, such as ``name`` and ``dtype``.

    Call arguments:
        inputs: ``[x, labels]``. The labels are integers of shape (batch,) or (batch, 1). One that
            is no class is an error, or gives NaN in traced code, which cannot raise.

    Example:
        >>> layer = ConditionalColoring(num_classes=10)
        >>> tuple(layer([np.ones((2, 4, 4, 8), "float32"), np.array([3, 7])]).shape)
        (2, 4, 4, 8)

    Reference:
        Siarohin, Sangineto and Sebe, "Whitening and Coloring Batch Transform for GANs", ICLR 2019.
    """

    def __init__(
        self, num_classes: int, axis: int = -1, *, num_bases: int | None = None, **kwargs: Any
    ) -> None:
        # In half precision, labels that come as floats would be rounded to other classes.
        super().__init__(**{**kwargs, "autocast": False})
        self.num_classes, self.axis = check_count("num_classes", num_classes, 1), axis
        self.num_bases = None if num_bases is None else check_count("num_bases", num_bases, 1)
        self.supports_masking = True

    def build(self, input_shape: Sequence[Any]) -> None:
        shape = self.compute_output_shape(input_shape)
        features, count = shape[self.axis], self.num_bases or self.num_classes
        if count * features**2 > MAX_ENTRIES:
            allowed = f"at most {MAX_ENTRIES // features**2} for {features} features"
            raise refuse("num_bases", self.num_bases, allowed)
        self.gamma = self.add_weight((features, features), "identity", name="gamma")
        self.beta = self.add_weight((features,), "zeros", name="beta")
        self.class_gamma = self.add_weight((count, features, features), "zeros", name="class_gamma")
        self.class_beta = self.add_weight((self.num_classes, features), "zeros", name="class_beta")
        if self.num_bases:
            self.mixture = self.add_weight((self.num_classes, count), name="mixture")

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Sequence[Any]:
        if len(input_shape) != 2 or not all(isinstance(s, list | tuple) for s in input_shape):
            raise ValueError(f"The inputs must be `[x, labels]`. Received: shape {input_shape}")
        shape, labels = map(tuple, input_shape)
        check_axis(self.axis, shape)
        if self.axis % len(shape) == 0:
            raise refuse("axis", self.axis, "another axis than the batch's")
        if not labels or labels[1:] not in ((), (1,)):
            raise refuse(
                "labels.shape", labels, "(batch,) or (batch, 1): classes, not one-hot rows"
            )
        return shape

    def compute_mask(self, inputs: Sequence[Any], previous_mask: Any) -> Any:
        return previous_mask[0] if previous_mask else None

    def call(self, inputs: Sequence[Any]) -> Any:
        _inputs.require_dense_and_real(self, inputs[0])
        x, given = backend.tensor(inputs[0], self.compute_dtype), ops.reshape(inputs[1], (-1,))
        xp, labels = (
            namespace_of(x),
            ops.clip(ops.cast(given, "int32"), 0, self.num_classes - 1),
        )
        known = ops.equal(ops.cast(labels, given.dtype), given)
        if xp.is_concrete(known) and not ops.all(known):
            first = ops.convert_to_numpy(given)[~ops.convert_to_numpy(known)][0].item()
            raise refuse("labels", first, f"integers from 0 to {self.num_classes - 1}")

        def own(table: Any) -> Any:
            return ops.take(backend.tensor(table, self.compute_dtype), labels, axis=0)

        gamma, beta = (backend.tensor(w, self.compute_dtype) for w in (self.gamma, self.beta))
        shape: list[int | None] = [None] * len(x.shape)
        shape[self.axis] = self.beta.shape[0]
        x = xp.with_shape(x, shape)
        if self.num_bases:
            bases = backend.tensor(self.class_gamma, self.compute_dtype)
            mixed = xp.product(own(self.mixture), xp.reshape(bases, (self.num_bases, -1)))
            matrices = xp.reshape(xp.cast(mixed, gamma.dtype), (-1, *gamma.shape))
        else:
            matrices = own(self.class_gamma)
        shifts = xp.where(known[:, None], beta + own(self.class_beta), np.nan)
        return apply_per_example(xp, x, gamma + matrices, shifts, self.axis)

    def get_config(self) -> dict[str, Any]:
        names = ("num_classes", "axis", "num_bases")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
