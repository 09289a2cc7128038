"""Running a model on sampled batches while its norm layers are watched."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras._diagnosis import advice, findings
from bwkeras._diagnosis.observer import MAX_FEATURES, Observer
from bwkeras._diagnosis.report import Report
from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import find, rounding, to_numpy
from bwkeras._inspect.norms import Norm, norms_of
from bwkeras._inspect.watching import intercepting, left_unchanged
from bwkeras.layers._per_example import PerExampleWhitening
from bwref.internal import check_count

_MAX_PROBE_EXAMPLES = 16
_EXAMPLES_FOR_MOMENTS = 2048


def diagnose(
    model: keras.Model, data: Any, *, batch_size: int, num_batches: int = 16, rng: Any = 0
) -> Report:
    """Measure what each ``BatchNormalization`` and `BatchWhitening` layer of a model sees.

    The model runs eagerly on random batches, with dropout off and its moving statistics, and once
    more with dropout on. It is left unchanged. Activations are reduced batch by batch, so memory
    does not grow with the data.

    Each batch starts with the same few probe examples, and the SND is corrected for those and for
    the finite data. Of a layer wider than 2,048 features, only the first 2,048 are examined. At
    most 1 GiB of an iterable is read. Instance, group and switchable whitening are left out, with a
    note.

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
    batch_size = check_count("batch_size", batch_size, 2)
    num_batches = check_count("num_batches", num_batches, 4)
    norms = norms_of(model)

    inputs = model_data.examples(model, data, max(_EXAMPLES_FOR_MOMENTS, num_batches * batch_size))
    total = model_data.count(inputs)
    # A batch of all the data would always be the same, and so would seem to have no noise.
    half = (total // 2, f"half of the {total} examples read from `data`, so that batches differ")
    check_count("batch_size", batch_size, 2, half)

    rng = np.random.default_rng(rng)
    probes = min(_MAX_PROBE_EXAMPLES, max(1, batch_size // 4))
    count = max(num_batches, min(total, _EXAMPLES_FOR_MOMENTS) // (batch_size - probes))
    observers: dict[tuple[str, int], Observer] = {}
    calls: Counter[str] = Counter()

    def observe(path: str, x: Any, mask: Any) -> None:
        calls[path] += 1
        key = (path, calls[path])
        if key not in observers:
            observers[key] = Observer(Norm.of(norms[path]), rounding(x), probes, num_batches, rng)
        observers[key].add(*_by_position(x, mask, norms[path].axis), noisy=noisy)

    with intercepting(norms, observe), left_unchanged(model):
        for rows in _batches(rng, total, batch_size, probes, count):
            batch = model_data.take(inputs, rows)
            _refuse_bad_examples(batch, rows)
            for noisy in (False, True):
                calls.clear()
                model(batch, training=noisy)

    # Probes, and batches drawn from few examples, vary less than batches in training do.
    correction = ((batch_size - 1) / (batch_size - probes) * total / (total - batch_size)) ** 0.5
    layers, notes = [], []
    for (path, call), observer in observers.items():
        name = path if call == 1 else f"{path} (call {call})"
        if problem := observer.problem():
            notes.append(f"{name} is left out: {problem}.")
            continue
        layers.append(findings.examine(name, observer, correction))
        if observer.features > MAX_FEATURES:
            notes.append(f"{name} is judged by its first {observer.width:,} features.")
    called = {path for path, _ in observers}
    notes += [
        f"{path} is left out: the model did not call it." for path in norms if path not in called
    ]
    notes += [
        f"{path} is left out: it whitens each example by a matrix of its own."
        for path in find(model, PerExampleWhitening)
    ]
    if not layers:
        raise ValueError(f"No layer of {model.name!r} could be measured. {' '.join(notes)}")
    return Report(model.name, batch_size, count, tuple(layers), tuple(notes), advice.MAX_NOISE)


def _by_position(inputs: Any, mask: Any, axis: int) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The input as (examples, positions, features) in float32 or wider, and the kept positions."""
    x = np.moveaxis(to_numpy(inputs), axis, -1)
    kept = np.ones((), bool) if mask is None else to_numpy(mask).astype(bool)
    kept = np.broadcast_to(kept.T, x.shape[-2::-1]).T  # A mask covers the first axes.
    x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    return x.reshape(len(x), -1, x.shape[-1]), kept.reshape(len(x), -1)


def _batches(
    rng: np.random.Generator, total: int, batch_size: int, probes: int, count: int
) -> Iterator[NDArray[np.intp]]:
    """Batches that all start with the same probes, and repeat no other example before they must."""
    size = batch_size - probes
    drawn = rng.choice(total, min(total, probes + count * size), replace=False)
    chosen, others = np.split(drawn, [probes])
    for index in range(count):
        start = index % (len(others) // size) * size
        if start == 0:
            rng.shuffle(others)
        yield np.concatenate([chosen, others[start : start + size]])


def _refuse_bad_examples(batch: Any, rows: NDArray[np.intp]) -> None:
    for array in model_data.leaves(batch):
        if array.dtype.kind == "f":
            bad = rows[~np.isfinite(array.reshape(len(rows), -1)).all(axis=1)]
            if len(bad):
                raise ValueError(
                    f"`data` must be finite, but example {bad[0]} holds NaN or infinity"
                )
