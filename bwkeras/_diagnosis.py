"""`diagnose` and `Report.apply` for Keras models."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import find, require_usable
from bwkeras._inspect.norms import norms_of
from bwkeras._surgery import graph
from bwkeras._surgery.adapter import KerasAdapter
from bwkeras._surgery.convert import convert
from bwkeras.layers._fitted import FittedLayer
from bwkeras.layers._per_example import PerExampleWhitening
from bwref.internal import diagnosis


def diagnose(
    model: keras.Model, data: Any, *, batch_size: int, num_batches: int = 16, rng: Any = 0
) -> diagnosis.Report:
    """Measure what each ``BatchNormalization`` and `BatchWhitening` layer of a model sees.

    The model runs eagerly on random batches, with dropout off and its moving statistics, and once
    more with dropout on. It is left unchanged. Activations are reduced batch by batch, so memory
    does not grow with the data.

    Each batch starts with the same few probe examples, and the SND is corrected for those and for
    the finite data. Of a layer wider than 2,048 features, only the first 2,048 are examined. At
    most 1 GiB of an iterable is read. Instance, group and switchable whitening are left out, with a
    note. A `Whitening` or a `PatchWhitening` is flagged if its output is far from white.

    Args:
        model: A built model. Nested models, custom layers and subclassed models are searched.
        data: The model's inputs, preprocessed as in training: an array, a list or dict of arrays,
            or an iterable of batches such as a ``tf.data.Dataset`` or a ``PyDataset``. Labels are
            ignored. Only the start of an iterable is read, so shuffle it.
        batch_size: The batch size that the model is, or will be, trained with, per replica.
        num_batches: How many batches the SND is measured over. Small batches get more for the
            other statistics, up to 2,048 examples.
        rng: A seed or generator, as for ``numpy.random.default_rng``.

    Returns:
        A `Report`, which prints as a table, shows in a notebook, plots and saves.

    Example:
        >>> layers = [keras.layers.Dropout(0.5), keras.layers.BatchNormalization(momentum=0)]
        >>> model = keras.Sequential([keras.Input((8,)), *layers])
        >>> x = np.random.default_rng(0).normal(size=(2000, 8))
        >>> _ = model(x, training=True)
        >>> layer = diagnose(model, x, batch_size=256).layers[0]
        >>> layer.rank, round(layer.variance_shift), layer.shift_cause
        (8, 2, 'dropout')
    """
    wanted = diagnosis.examples_wanted(batch_size, num_batches)
    require_usable(model)
    norms = norms_of(model, required=not find(model, FittedLayer))
    inputs = model_data.examples(model, data, wanted)

    def run(rows: NDArray[np.intp], with_dropout: bool) -> None:
        batch = model_data.take(inputs, rows)
        diagnosis.require_finite(model_data.leaves(batch), rows)
        model(batch, training=with_dropout)

    return diagnosis.diagnose(
        KerasAdapter(model),
        norms,
        run,
        name=model.name,
        total=model_data.count(inputs),
        batch_size=batch_size,
        num_batches=num_batches,
        rng=rng,
        per_example=list(find(model, PerExampleWhitening)),
    )


@diagnosis.follow.register(keras.Model)
def _follow(
    model: keras.Model, reports: Sequence[diagnosis.LayerReport], data: Any, **arguments: Any
) -> keras.Model:
    changes = diagnosis.changes(reports, KerasAdapter(model), norms_of(model))
    if not changes:
        return graph.plain_copy(model)
    if len(changes) > 1 and isinstance(data, Iterator):
        data = model_data.examples(model, data, diagnosis.KEPT_EXAMPLES)
    for (method, size), paths in changes.items():
        chosen = [layer for path, layer in norms_of(model).items() if path in paths]
        settings = {"method": method, "group_size": size, **arguments}
        model = convert(model, chosen.__contains__, data=data, verbose=False, **settings)
    return model
