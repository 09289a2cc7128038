"""Plain SGD on a classifier, reproducibly, with a watch for divergence."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bwkeras.experiments.datasets import Dataset, Samples

PAPER_BATCH_SIZE = 1024
_SMALLEST_DEFAULT_BATCH_SIZE = 32
# The moving statistics average about 1 / (1 − momentum) = 10 steps.
_FEWEST_DEFAULT_STEPS = 10
DEFAULT_EPOCHS = 10


@dataclass(frozen=True)
class Settings:
    """What all the norms of one comparison share."""

    epochs: int
    batch_size: int
    learning_rate: float
    seed: int


@dataclass(frozen=True)
class Epoch:
    """The means over one epoch's training steps, and the test accuracy at its end."""

    epoch: int
    train_loss: float
    train_error: float
    test_accuracy: float


@dataclass(frozen=True)
class History:
    """The finished epochs, and the epoch in which a value stopped being finite, if one did."""

    epochs: list[Epoch]
    diverged_in_epoch: int | None
    seconds: float


class _Diverged(Exception):
    pass


def default_batch_size(num_samples: int) -> int:
    """Halve the paper's batch until an epoch has enough steps for the moving statistics.

    >>> default_batch_size(60_000), default_batch_size(1_438), default_batch_size(20)
    (1024, 128, 20)
    """
    size = PAPER_BATCH_SIZE
    while size > _SMALLEST_DEFAULT_BATCH_SIZE and num_samples < size * _FEWEST_DEFAULT_STEPS:
        size //= 2
    return min(size, num_samples)


def default_epochs(steps_per_epoch: int) -> int:
    """Make up for short epochs, so that the moving statistics forget their initial values.

    >>> default_epochs(58), default_epochs(3)
    (10, 34)
    """
    return max(DEFAULT_EPOCHS, math.ceil(DEFAULT_EPOCHS * _FEWEST_DEFAULT_STEPS / steps_per_epoch))


def input_scaling(x: NDArray[Any]) -> keras.layers.Rescaling:
    """Return the layer that maps the range of `x` to [−1, 1], and constants to 0.

    Pixels share one range. The columns of a table have their own units, so each gets its own.
    """
    axis = 0 if x.ndim == 2 and x.dtype != np.uint8 else None
    low, high = (np.asarray(bound, np.float64) for bound in (x.min(axis), x.max(axis)))
    scale = 2 / np.where(high > low, high - low, np.inf)
    return keras.layers.Rescaling(scale.tolist(), (-scale * (low + high) / 2).tolist())


def batches(num_samples: int, settings: Settings, epoch: int) -> Iterator[NDArray[np.intp]]:
    """Yield the indices of each full batch, in an order fixed by the seed and the epoch.

    The remainder sits this epoch out: a few samples have a singular covariance, and one step on
    them would spoil the weights and the moving statistics just before the test.
    """
    order = np.random.default_rng([settings.seed, epoch]).permutation(num_samples)
    for end in range(settings.batch_size, num_samples + 1, settings.batch_size):
        yield order[end - settings.batch_size : end]


def train(model: keras.Model, data: Dataset, settings: Settings, label: str) -> History:
    """Train a model that returns logits, until the last epoch or the first non-finite value."""
    start = time.perf_counter()
    model.compile(
        optimizer=keras.optimizers.SGD(settings.learning_rate),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
    )
    epochs: list[Epoch] = []
    diverged_in_epoch = None
    steps = settings.epochs * (len(data.train) // settings.batch_size)
    with tqdm(total=steps, desc=label, unit="step", mininterval=0.5) as progress:
        for number in range(1, settings.epochs + 1):
            try:
                epoch = _run_epoch(model, data, settings, number, progress)
            except _Diverged:
                diverged_in_epoch = number
                progress.set_postfix_str(f"diverged in epoch {number}", refresh=False)
                break
            epochs.append(epoch)
            progress.set_postfix_str(f"test {epoch.test_accuracy:.1%}", refresh=False)
    return History(epochs, diverged_in_epoch, time.perf_counter() - start)


def _run_epoch(
    model: keras.Model, data: Dataset, settings: Settings, number: int, progress: tqdm
) -> Epoch:
    steps = []
    for indices in batches(len(data.train), settings, number):
        x, y = data.train.x[indices].astype(np.float32), data.train.y[indices]
        step = model.train_on_batch(x, y, return_dict=True)
        _require_finite(step["loss"])
        steps.append(step)
        progress.update()
    # An overflowed variance normalizes everything to zero, which leaves the loss finite.
    _require_finite(*model.get_weights())
    return Epoch(
        epoch=number,
        train_loss=math.fsum(step["loss"] for step in steps) / len(steps),
        train_error=math.fsum(1 - step["accuracy"] for step in steps) / len(steps),
        test_accuracy=_accuracy(model, data.test, settings.batch_size),
    )


def _accuracy(model: keras.Model, samples: Samples, batch_size: int) -> float:
    correct = 0
    for start in range(0, len(samples), batch_size):
        batch = slice(start, start + batch_size)
        logits = model.predict_on_batch(samples.x[batch].astype(np.float32))
        _require_finite(logits)
        correct += int(np.sum(logits.argmax(axis=1) == samples.y[batch]))
    return correct / len(samples)


def _require_finite(*values: NDArray[Any] | float) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise _Diverged
