"""One run of `fit`, and what the layer's score must be beside the others'."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras
import numpy as np

import bwkeras
from bwkeras.layers import BatchWhitening

NORMS = {
    "batch norm": keras.layers.BatchNormalization,
    "whitening": BatchWhitening,
    "recalibrated": BatchWhitening,
    "momentum 0.9": partial(BatchWhitening, momentum=0.9),
}
POINTS_BEHIND = {"batch norm": 1, "recalibrated": 3, "momentum 0.9": 0.7}


class Task(NamedTuple):
    name: str
    problem: Callable
    batch_size: int
    epochs: int
    falling: bool  # whether the rate falls to zero, or stays
    rate: float = 1e-3
    shuffle: bool = True
    also: tuple = ()  # which of `NORMS` run besides the first two

    @property
    def norms(self):
        return ("batch norm", "whitening", *self.also)


def fit(task, problem, norm, seed):
    """The trained model, and its validation accuracies in percent, or its mean squared errors.

    With a falling rate there is one score, at the end. Otherwise each of the later half of the
    epochs has one.
    """
    keras.utils.set_random_seed(seed)
    model, (x, y) = problem.network(NORMS[norm]), problem.train
    steps = task.epochs * -(-len(x) // task.batch_size)
    rate = keras.optimizers.schedules.CosineDecay(task.rate, steps) if task.falling else task.rate
    if problem.is_regression:
        model.compile(keras.optimizers.Adam(rate), "mse")
    else:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    first = task.epochs if task.falling else task.epochs // 2 + 1
    history = model.fit(
        x,
        y,
        task.batch_size,
        task.epochs,
        verbose=0,
        shuffle=task.shuffle,
        validation_data=problem.validation,
        validation_batch_size=500,
        validation_freq=list(range(first, task.epochs + 1)),
        callbacks=[bwkeras.callbacks.Recalibrate(x)] if norm == "recalibrated" else [],
    ).history
    scores = (
        history["val_loss"] if problem.is_regression else 100 * np.array(history["val_accuracy"])
    )
    return model, list(map(float, scores))


def keeps_up(ours, theirs, norm, is_regression):
    """A regression's target has a variance of 1."""
    return ours <= 1.25 * theirs + 0.002 if is_regression else ours >= theirs - POINTS_BEHIND[norm]
