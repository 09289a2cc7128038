"""The one training loop: Keras's `fit`, with progress, a check for divergence, and backups."""

import importlib
import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from bwkeras._experiments import UserError, files
from bwkeras._experiments.datasets.feeds import Batch, EpochBatches

Measures = dict[str, float]

_WEIGHTS, _HISTORY = "latest.weights.h5", "course.json"


class Diverged(Exception):
    """A value is NaN or infinite."""


def check_divergence(*values: Any) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise Diverged


@dataclass
class History:
    """The finished epochs, and the epoch in which a value stopped being finite, if one did."""

    epochs: list[Measures] = field(default_factory=list)
    diverged_in_epoch: int | None = None
    seconds: float = 0.0


def fit(
    model: keras.Model,
    batches: Callable[[int], EpochBatches],
    epochs: int,
    measure: Callable[[Measures], Measures],
    label: str,
    backups: Path | None = None,
) -> History:
    """Train a compiled model until the last epoch or the first non-finite value.

    Args:
        batches: Returns the batches of an epoch, given its number from 1.
        measure: Turns an epoch's logs into what is recorded of it. It may raise `Diverged`.
        backups: A folder to resume from, and to save to after each epoch.
    """
    history = _resume(model, backups) if backups else History()
    start, done, steps = time.perf_counter() - history.seconds, len(history.epochs), len(batches(1))
    bar = tqdm(
        total=epochs * steps,
        initial=done * steps,
        desc=label,
        unit="step",
        mininterval=0.5,
        # A file would keep every redrawing of the bar, so it gets a line an epoch instead.
        disable=not (sys.stdout.isatty() and sys.stderr.isatty()),
    )
    with bar:
        for epoch in range(done + 1, epochs + 1):
            try:
                measures = measure(_fit_epoch(model, batches(epoch), bar))
                history.epochs.append({"epoch": epoch, **measures})
                accuracy = measures.get("test_accuracy")
                outcome = "done" if accuracy is None else f"test {accuracy:.1%}"
            except Diverged:
                history.diverged_in_epoch, outcome = epoch, "diverged"
            history.seconds = time.perf_counter() - start
            bar.set_postfix_str(outcome, refresh=False)
            if bar.disable:
                print(f"Epoch {epoch} of {epochs}, {label.strip()}: {outcome}", flush=True)
            if history.diverged_in_epoch:
                break
            if backups:
                _back_up(model, history, backups)
    return history


def _fit_epoch(model: keras.Model, batches: EpochBatches, bar: tqdm) -> Measures:
    """Train on `batches` and return Keras's logs, or raise `Diverged`."""
    prepare = _as_tf_dataset if keras.backend.backend() == "tensorflow" else nullcontext
    progress = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: bar.update())
    with prepare(batches) as data, warnings.catch_warnings():
        # Recipes use too small a batch on purpose, and `train` prints one note about it.
        # A warning from each layer would break up the progress bar.
        warnings.filterwarnings("ignore", "A batch of .* cannot whiten")
        result = model.fit(
            data, steps_per_epoch=len(batches), shuffle=False, callbacks=[progress], verbose=0
        )
    logs = {name: value for name, [value] in result.history.items()}
    # An overflowed variance normalizes everything to zero, which leaves the loss finite.
    check_divergence(*logs.values(), *model.get_weights())
    return logs


@contextmanager
def _as_tf_dataset(batches: EpochBatches) -> Iterator[Any]:
    """The batches without the autotuning that Keras would add.

    On one core, the tuner's thread cannot be woken, and `fit` waits up to a minute for it to end.
    """
    tf = importlib.import_module("tensorflow")
    unreadable: list[UserError] = []

    def generate() -> Iterator[Batch]:
        try:
            yield from (batches[step] for step in range(len(batches)))
        except UserError as error:
            unreadable.append(error)
            raise

    signature = tuple(tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in batches[0])
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    try:
        yield dataset.prefetch(2).with_options(options)
    except tf.errors.OpError as error:  # It wraps whatever the generator raises.
        if unreadable:
            raise unreadable[0] from error
        raise


def _resume(model: keras.Model, backups: Path) -> History:
    latest = max(backups.glob("epoch-*"), default=None)
    if latest is None:
        return History()
    model.load_weights(latest / _WEIGHTS)
    return History(**json.loads((latest / _HISTORY).read_bytes()))


def _back_up(model: keras.Model, history: History, backups: Path) -> None:
    def save(draft: Path) -> None:
        draft.mkdir()
        model.save_weights(draft / _WEIGHTS)
        files.write_json(draft / _HISTORY, vars(history))

    earlier = list(backups.glob("epoch-*"))
    # The two files appear together, in a new folder, so a kill cannot leave them out of step.
    files.write(backups / f"epoch-{len(history.epochs):06}", save)
    for folder in earlier:
        shutil.rmtree(folder)
