"""The one training loop: Keras's `fit`, with progress, a watch for divergence, and backups."""

import importlib
import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from bwkeras._experiments import files

Measures = dict[str, float]


class Diverged(Exception):
    """A value is NaN or infinite."""


def check_divergence(*values: Any) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise Diverged


@dataclass
class Course:
    """The finished epochs, and the epoch in which a value stopped being finite, if one did."""

    epochs: list[Measures] = field(default_factory=list)
    diverged_in_epoch: int | None = None
    seconds: float = 0.0


def fit(
    model: keras.Model,
    feed: Callable[[range], Any],
    *,
    epochs: int,
    steps: int,
    measure: Callable[[Measures], Measures],
    label: str,
    backups: Path | None = None,
) -> Course:
    """Train a compiled model until the last epoch or the first non-finite value.

    Args:
        feed: Given epoch numbers, counted from 1, returns `steps` batches for each, in order.
        measure: Turns an epoch's logs into what is recorded of it. It may raise `Diverged`.
        backups: A folder to resume from, and to save to after each epoch.
    """
    course, latest = _resume(backups)
    done = len(course.epochs)
    restore = [_Restore(str(latest), delete_checkpoint=False)] if latest else []
    bar = tqdm(
        total=epochs * steps,
        initial=done * steps,
        desc=label,
        unit="step",
        mininterval=0.5,
        disable=not (sys.stdout.isatty() and sys.stderr.isatty()),
    )

    def show(epoch: int, outcome: str) -> None:
        """Beside the bar. A file would keep every redrawing of that, so it gets a line instead."""
        if bar.disable:
            print(f"Epoch {epoch} of {epochs}, {label.strip()}: {outcome}", flush=True)
        else:
            bar.set_postfix_str(outcome, refresh=False)

    with bar, warnings.catch_warnings():
        # The commands ask for this on purpose, or say it once; each layer would cut into the bar.
        warnings.filterwarnings("ignore", "A batch of .* cannot whiten")
        journal = _Journal(course, measure, bar, show, backups)
        try:
            model.fit(
                # Killed after its last backup, a run still needs `fit` to restore the weights.
                _untuned(feed(range(min(done + 1, epochs), epochs + 1))),
                epochs=epochs,
                steps_per_epoch=steps,
                shuffle=False,
                callbacks=[*restore, journal],
                verbose=0,
            )
        except Diverged:
            course.diverged_in_epoch = len(course.epochs) + 1
            show(course.diverged_in_epoch, "diverged")
        journal.clock()
    return course


def _untuned(batches: Any) -> Any:
    """On TensorFlow, a `PyDataset` without the autotuning that Keras would add.

    On one core, the tuner's thread cannot be woken, and `fit` waits up to a minute for it to end.
    """
    if keras.backend.backend() != "tensorflow" or not isinstance(batches, keras.utils.PyDataset):
        return batches
    tf = importlib.import_module("tensorflow")
    signature = tuple(tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in batches[0])
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = tf.data.Dataset.from_generator(
        lambda: (batches[index] for index in range(len(batches))), output_signature=signature
    )
    return dataset.prefetch(2).with_options(options)


def _resume(backups: Path | None) -> tuple[Course, Path | None]:
    latest = max(backups.glob("epoch-*"), default=None) if backups else None
    if latest is None:
        return Course(), None
    return Course(**json.loads((latest / "course.json").read_bytes())), latest


class _Restore(keras.callbacks.BackupAndRestore):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """`_Journal` saves instead."""


class _Journal(keras.callbacks.Callback):
    def __init__(
        self,
        course: Course,
        measure: Callable[[Measures], Measures],
        bar: tqdm,
        show: Callable[[int, str], None],
        backups: Path | None,
    ) -> None:
        super().__init__()
        self._course, self._measure, self._bar, self._backups = course, measure, bar, backups
        self._show = show
        self._start = time.perf_counter() - course.seconds

    def clock(self) -> None:
        self._course.seconds = time.perf_counter() - self._start

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._bar.update()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # An overflowed variance normalizes everything to zero, which leaves the loss finite.
        check_divergence(*logs.values(), *self.model.get_weights())
        measures = self._measure(logs)
        self._course.epochs.append({"epoch": epoch + 1, **measures})
        accuracy = measures.get("test_accuracy")
        self._show(epoch + 1, "done" if accuracy is None else f"test {accuracy:.1%}")
        self.clock()
        if self._backups:
            self._back_up(self._backups, epoch)

    def _back_up(self, backups: Path, epoch: int) -> None:
        # Keras writes its two files in place, so a kill could leave them torn or out of step.
        # Here they and the measures appear together, in a new folder.
        earlier = list(backups.glob("epoch-*"))
        with files.replacing(backups / f"epoch-{epoch + 1:06}") as draft:
            saver = keras.callbacks.BackupAndRestore(str(draft))
            saver.set_model(self.model)
            saver.on_epoch_end(epoch)
            files.write_json(draft / "course.json", vars(self._course))
        for folder in earlier:
            shutil.rmtree(folder)
