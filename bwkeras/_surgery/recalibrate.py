"""Moving statistics from a pass over the data."""

from collections.abc import Sequence
from typing import Any

import keras

from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import find
from bwkeras._inspect.norms import norms_of
from bwkeras._surgery.adapter import KerasAdapter, with_progress
from bwkeras.layers import BatchWhitening, SwitchableWhitening
from bwref.internal import check_count, pooling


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

    Correlations are shrunk as in the layer's last steps of training, whatever ``batch_size`` is
    here. To do all this during ``fit``, use `callbacks.Recalibrate`.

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
    norms = norms_of(model, switchable=True)
    frozen = [path for path, layer in norms.items() if not layer.trainable]
    batches = with_progress(model_data.batches(model, data, batch_size), verbose)
    spared = {"they are frozen, with `trainable = False`": frozen}
    pooling.recalibrate(KerasAdapter(model), norms, batches, spared)


def recalibratable(model: keras.Model) -> dict[str, Any]:
    found = find(model, (keras.layers.BatchNormalization, BatchWhitening, SwitchableWhitening))
    return {path: layer for path, layer in found.items() if layer.trainable and layer.built}


def recalibrate_in_training(model: keras.Model, batches: Sequence[Any]) -> None:
    """As `recalibrate`, but a frozen norm, or none at all, is nothing to report."""
    if norms := recalibratable(model):
        adapter = KerasAdapter(model)
        for path, pooled in pooling.collect(adapter, norms, batches).items():
            pooled.store(adapter.view(norms[path]))
