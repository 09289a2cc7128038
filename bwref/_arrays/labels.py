"""What in a user's data is a batch, and what is a label. Every reader of ``data`` asks here."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from bwref._arrays.namespaces import is_tensorflow_tensor


def holds_batches(parts: Sequence[Sequence[Any]], labels_fit: bool | None = True) -> bool:
    """Whether a tuple is batches, as from ``x.split(100)``, and not ``(inputs, labels, weights)``.

    Args:
        parts: The arrays in each part of the tuple.
        labels_fit: Whether labels could look just like the inputs, or None if that is not known.
    """

    def looks(part: Sequence[Any]) -> list[Any]:
        return [(np.shape(x)[1:], str(getattr(x, "dtype", ""))) for x in part]

    first, *others = parts
    if not (first and others) or any(looks(part) != looks(first) for part in others):
        return False
    if all(a is b for a, b in zip(first, others[0], strict=True)):  # an autoencoder's pair
        return False
    # Sample weights are a vector, with one for each example.
    most_parts = 3 if np.ndim(first[0]) == 1 else 2
    if len(parts) > most_parts or len({np.shape(part[0])[:1] for part in parts}) > 1:
        return True
    if labels_fit is not False:
        warnings.warn(
            "`data` is a tuple whose second part could be labels or another batch. It is read as "
            f"{'`(inputs, labels)`' if labels_fit else 'batches'}. To be plain, pass the inputs "
            "alone, or the batches as a list.",
            stacklevel=5,
        )
    return not labels_fit


def is_labelled(batch: Any) -> bool:
    """Whether this is ``(x, y)``, which a DataLoader gives as a list, rather than rows."""
    first = batch[0] if isinstance(batch, list | tuple) and batch else None
    return isinstance(first, dict) or len(getattr(first, "shape", ())) >= 2


def as_batches(data: Any) -> Any:
    """A tuple as a list of batches, for a layer with one input. Anything else stays as it is."""
    if not (isinstance(data, tuple) and is_labelled(data)):
        return data
    return list(data) if holds_batches([[part] for part in data]) else [data]


def without_labels(batch: Any) -> Any:
    """The inputs of a batch that a layer adapts to."""
    batch = batch[0] if is_labelled(batch) else batch
    if isinstance(batch, dict):
        raise TypeError(f"A batch must be one array. Received: a dict of {list(batch)}")
    batch = batch.flat_values if hasattr(type(batch), "flat_values") else batch  # It is ragged.
    # No one expects a gradient to flow through `adapt`, so the fit need not object to one.
    if is_tensorflow_tensor(batch) and hasattr(batch, "numpy"):
        return batch.numpy()
    return batch.detach() if getattr(batch, "requires_grad", False) else batch
