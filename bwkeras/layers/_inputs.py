"""What a layer may be given besides a dense tensor of known shape, and Keras's own masks."""

from collections.abc import Callable
from typing import Any

import keras

from bwkeras._backends import keras_private
from bwref.internal import namespace_of, refuse


def is_ragged(inputs: Any) -> bool:
    return hasattr(inputs, "flat_values")


def require_dense_and_real(layer: Any, inputs: Any) -> None:
    if "complex" in str(inputs.dtype):
        raise refuse("inputs.dtype", inputs.dtype, "a real type")
    if is_ragged(inputs):
        raise TypeError(
            f"The layer {layer.name!r} takes no ragged tensor. Pad it with `.to_tensor()`, and "
            "mask the padding."
        )
    if hasattr(inputs, "dense_shape"):
        raise TypeError(f"The layer {layer.name!r} takes no sparse tensor. Make it dense first.")


def ragged_values(inputs: Any, axis: int | None = None) -> Any:
    """The values of a ragged tensor at its own rank: each ragged axis has length 1, but the last.

    Anything else is returned as it is. ``axis`` holds the features, so it must not be ragged.
    """
    if not is_ragged(inputs):
        return inputs
    if axis is not None and axis % len(inputs.shape) <= inputs.ragged_rank:
        raise refuse("axis", axis, f"behind the ragged axes of the input's shape {inputs.shape}")
    return inputs.flat_values[(None,) * inputs.ragged_rank]


def map_ragged(function: Callable[[Any], Any], inputs: Any, axis: int | None = None) -> Any:
    """Run ``function`` on the `ragged_values`, and cut its result into the same rows."""
    y = function(ragged_values(inputs, axis))
    return inputs.with_flat_values(y[(0,) * inputs.ragged_rank])


def with_known_features(layer: Any, x: Any) -> Any:
    """``x`` with the number of features that ``layer`` was built for, which a graph may lack."""
    if x.shape[layer.axis] is not None:
        return x
    shape: list[int | None] = [None] * len(x.shape)
    shape[layer.axis] = layer.input_spec.axes[layer.axis]
    return namespace_of(x).with_shape(x, shape)


# In these versions a model's graph may compute the mask a second time.
_RECOMPUTES = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)


def require_whole_samples(layer: Any, inputs: Any, mask: Any) -> None:
    """Refuse a mask from an earlier layer if it runs along the feature axis.

    Such a mask covers the input's first axes, whichever holds the features.
    """
    if mask is None or len(mask.shape) <= layer.axis % len(inputs.shape):
        return
    pairs = zip(mask.shape, inputs.shape, strict=False)
    leading = all(a == b or not isinstance(a, int) or not isinstance(b, int) for a, b in pairs)
    if leading and _is_passed_on(mask, keras_private.mask_of(inputs)):
        raise ValueError(
            f"The mask that reaches {layer.name!r} covers the first axes of its input, "
            f"{tuple(mask.shape)} of {tuple(inputs.shape)}, and so hides single features along "
            f"axis={layer.axis}. Only whole samples can be left out: put the features last, or "
            "pass a `mask` with the input's shape less that axis."
        )


def _is_passed_on(mask: Any, attached: Any) -> bool:
    alike = attached is not None and tuple(attached.shape) == tuple(mask.shape)
    return mask is attached or (_RECOMPUTES and alike)
