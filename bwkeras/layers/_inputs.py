"""What a layer may be given besides a dense tensor of known shape, mostly by TensorFlow."""

from collections.abc import Callable
from typing import Any

from bwkeras._backends import backend
from bwref.internal import refuse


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
    return backend.namespace(x).with_shape(x, shape)
