"""Keras's part of the check of a copy: running a model while its layers' outputs are read."""

import warnings
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._backends import backend, keras_private
from bwkeras._inspect import data as model_data
from bwkeras._inspect import inputs as model_inputs
from bwkeras._inspect.layers import left_unchanged, to_numpy, wrapping
from bwkeras._surgery import graph
from bwkeras.layers._inputs import is_ragged
from bwref.internal import checking, namespace_of


class KerasReference(checking.Reference):
    """What every layer of a model gives for a few examples of ``batch``.

    The layers in ``at_inference`` run with ``training=False``, whatever they are called with.

    Attributes:
        training: The layers that were called with ``training=True`` although the model was not.
    """

    def __init__(self, model: keras.Model, batch: Any, at_inference: Collection[Any]) -> None:
        self._batch = model_data.take(batch, _chosen_rows(model, batch))
        self._at_inference = at_inference
        self.training: set[Any] = set()
        super().__init__(model, {layer: layer.name for layer in graph.leaf_layers(model)})

    def has_masks(self) -> bool:
        return bool(graph.masked_layers(self.model))

    def run(self, model: Any, layers: Collection[Any], after_call: checking.AfterCall) -> None:
        def wrapper(layer: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training") and model is self.model:
                self.training.add(layer)
            if layer in self._at_inference and "training" in kwargs:
                kwargs["training"] = False
            first, mask = next(iter(_tensors([args, kwargs])), None), kwargs.get("mask")
            if first is not None and not namespace_of(first).is_concrete(first):
                return call(*args, **kwargs)  # as under rematerialization; later layers compare
            if not keras.ops.is_tensor(mask):
                mask = None if first is None else keras_private.mask_of(first)
            mask = mask if layer.supports_masking else None

            outputs = call(*args, **kwargs)
            is_rounded = first is not None and checking.rounding(first.dtype)
            snapshots = [_snapshot(y, mask) for y in _tensors(outputs)]
            wanted = after_call(layer, _snapshot(first) if is_rounded else None, snapshots)
            return outputs if wanted is None else _filled(outputs, wanted)

        with left_unchanged(model), wrapping(layers, wrapper):
            outputs = _tensors(model(self._batch, training=False))
            after_call(model, None, [_snapshot(y, keras_private.mask_of(y)) for y in outputs])


def reference(
    model: keras.Model, batch: Any, at_inference: Collection[Any] = ()
) -> KerasReference | None:
    """On ``batch``, or else on a made-up one. None, with a warning, if the model takes none."""
    if batch is not None:
        return KerasReference(model, batch, at_inference)
    cause = "it does not say what its inputs are"
    for made_up in model_inputs.made_up(model, checking.EXAMPLES):
        try:
            return KerasReference(model, made_up, at_inference)
        except Exception as error:  # A user's layer may raise anything at odd values.
            cause = f"it fails on a made-up batch with {type(error).__name__}"
    warnings.warn(
        f"The copy of {model.name!r} was not checked, since {cause}. Pass `data`, or "
        "`check=False`.",
        stacklevel=3,
    )
    return None


def _chosen_rows(model: keras.Model, batch: Any) -> NDArray[Any]:
    """The first few, and the one with the most zeros, which may be padding."""
    size, count = model_inputs.declared_batch_size(model), model_data.count(batch)
    if size or count <= checking.EXAMPLES:
        return np.arange(min(size or count, count))
    zeros = sum(np.reshape(x == 0, (count, -1)).sum(axis=1) for x in model_data.leaves(batch))
    return np.append(np.arange(checking.EXAMPLES - 1), np.argmax(zeros))


def _is_compared(value: Any) -> bool:
    """A ragged tensor is not, but what later layers make of it is."""
    return bool(keras.ops.is_tensor(value)) and not is_ragged(value)


def _tensors(nest: Any) -> list[Any]:
    return list(filter(_is_compared, keras.tree.flatten(nest)))


def _snapshot(tensor: Any, mask: Any = None) -> checking.Snapshot:
    values, unmasked = to_numpy(tensor), np.ones((), bool)
    if mask is not None and values.shape[: len(mask.shape)] == tuple(mask.shape):
        # A mask covers the first axes.
        unmasked = np.expand_dims(to_numpy(mask) != 0, tuple(range(len(mask.shape), values.ndim)))
    rounding = checking.rounding(tensor.dtype)
    is_half = rounding > checking.rounding("float32")
    # On PyTorch a GPU's convolutions use TF32 by default, though its products do not.
    if rounding and (namespace_of(tensor).tf32 or getattr(tensor, "is_cuda", False)):
        rounding = max(rounding, checking.TF32_ROUNDING)
    return checking.Snapshot(np.array(values, np.float32 if is_half else None), rounding, unmasked)


def _filled(outputs: Any, values: list[NDArray[Any]]) -> Any:
    """The same nest of tensors, with these values."""
    remaining = iter(values)

    def fill(y: Any) -> Any:
        if not _is_compared(y):
            return y
        return backend.tensor(next(remaining).copy(), keras.backend.standardize_dtype(y.dtype))

    return keras.tree.map_structure(fill, outputs)
