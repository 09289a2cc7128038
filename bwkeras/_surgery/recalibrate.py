"""Moving statistics from a pass over the data."""

import warnings
from collections.abc import Mapping
from typing import Any

import keras

from bwkeras._inspect import data as model_data
from bwkeras._inspect.norms import Norm, norms_of
from bwkeras._surgery import statistics
from bwref import Moments
from bwref.internal import check_count, listing


def recalibrate(
    model: keras.Model, data: Any, *, batch_size: int = 256, verbose: bool = True
) -> None:
    """Replace each norm layer's moving statistics by those of ``data``, taken with dropout off.

    This cures statistics that lag behind the weights, that come from other data, or that dropout
    before a norm has inflated. It covers ``BatchNormalization``, `BatchWhitening` and
    `SwitchableWhitening` layers at any depth, in subclassed models too. Frozen layers keep their
    statistics, with a warning.

    It reads the data once, a batch at a time. During that pass, each norm uses the statistics
    collected so far. So the first norm's statistics are exact, and a later one's converge as the
    pass goes on. No other weight changes, and if it fails or is interrupted, none does.

    Args:
        model: A built model, which is changed in place.
        data: The model's inputs, preprocessed as at inference: an array, a list or dict of arrays,
            or a finite iterable of batches such as a ``tf.data.Dataset`` or a ``PyDataset``. Labels
            are ignored. Arrays are read in a fixed random order; shuffle an iterable yourself.
        batch_size: How many examples of arrays to run at a time. An iterable keeps its batches.
        verbose: Whether to show a progress bar.

    Forms of data:
        A SciPy sparse matrix, a DataFrame and a ``DataLoader`` are taken too. A tuple is read as
        ``(inputs, labels)`` if it can be, with a warning where it could also be batches. Ragged
        tensors and arrays with masked entries are refused.

    Example:
        >>> import numpy as np
        >>> norm = keras.layers.BatchNormalization()
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dropout(0.5), norm])
        >>> recalibrate(model, np.array([[1.0], [3.0], [5.0], [7.0]]), verbose=False)
        >>> [float(weight[0]) for weight in norm.get_weights()[2:]]  # mean and variance
        [4.0, 5.0]
    """
    batch_size = check_count("batch_size", batch_size, 1)
    found = norms_of(model, switchable=True)
    norms = {path: layer for path, layer in found.items() if layer.trainable}
    if not norms:
        raise ValueError(
            f"Every norm layer of {model.name!r} is frozen, and so keeps its statistics. Set "
            "`trainable = True` on those to recalibrate."
        )
    batches = model_data.batches(model, data, batch_size)
    collected = statistics.collect(model, norms, batches, verbose=verbose)

    # Before anything is stored, since a warning may be set to raise.
    kept = {
        "they have `trainable = False`": [path for path in found if path not in norms],
        "no sample reached them": [path for path in norms if path not in collected],
    }
    for reason, paths in kept.items():
        if paths:
            names = listing(paths)
            warnings.warn(f"These layers keep their statistics, as {reason}: {names}", stacklevel=2)
    _store_all_or_none(norms, collected)


def _store_all_or_none(norms: Mapping[str, Any], collected: Mapping[str, Moments]) -> None:
    before = {path: norms[path].get_weights() for path in collected}
    try:
        for path, moments in collected.items():
            Norm.of(norms[path]).store(moments)
    except BaseException:
        for path, weights in before.items():
            norms[path].set_weights(weights)
        raise
