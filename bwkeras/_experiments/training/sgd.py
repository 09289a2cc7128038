"""The classifiers by name, and reproducible SGD on them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from bwkeras import models
from bwkeras._experiments.catalog import DEFAULT_EPOCHS
from bwkeras._experiments.datasets import feeds
from bwkeras._experiments.training import devices, estimates, fitting
from bwkeras._experiments.training.norms import NormSpec

_SMALLEST_DEFAULT_BATCH_SIZE = 32
# The moving statistics average about 1 / (1 − momentum) = 10 steps.
_FEWEST_DEFAULT_STEPS = 10
# Each call solves for the whitening matrices, so tiny batches would be slow.
_LEAST_TEST_BATCH = 250
_FINAL_COSINE_RATE = 1e-4  # as a share of the first rate


@dataclass(frozen=True)
class Network:
    model: str
    width: int
    placement: str = "A"

    def build(
        self,
        shape: Sequence[int],
        num_classes: int,
        norm: NormSpec,
        scaling: keras.Layer,
        seed: int,
        *,
        whitening: Callable[..., keras.Layer] | None = None,
        synchronized: bool = False,
    ) -> keras.Model:
        """As in the paper, the MLP's norms have no scale and shift.

        `whitening` is a class to use in place of `BatchWhitening`.
        """
        options: dict[str, Any] = {"synchronized": synchronized, "whitening": whitening}
        common: dict[str, Any] = {"width": self.width, "preprocessing": scaling, "seed": seed}
        if self.model == "mlp":
            return models.mlp(shape, num_classes, partial(norm.layer, **options), **common)
        layer = partial(norm.layer, "scale_shift", **options)
        if self.model == "vgg":
            return models.vgg(shape, num_classes, layer, **common)
        return models.resnet(
            shape,
            num_classes,
            None if norm.method == "bn" else layer,
            depth=int(self.model.removeprefix("resnet")),
            placement=self.placement,
            other_norm=partial(NormSpec.parse("bn").layer, "scale_shift", **options),
            **common,
        )


@dataclass(frozen=True)
class Regimen:
    """The settings of SGD, which all the norms of one comparison share.

    Attributes:
        schedule: `step` multiplies the rate by `drop_factor` at each of `drops`, which are shares
            of the training. `cosine` lowers it smoothly.
        weight_decay: Applies to every trainable weight, as a term of its gradient.
        steps: The most batches that an epoch takes, and that a test does.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    sgd_momentum: float = 0.0
    weight_decay: float = 0.0
    schedule: str = "step"
    drops: Sequence[float] = ()
    drop_factor: float = 0.1
    augment: bool = False
    steps: int | None = None


def default_batch_size(num_samples: int, largest: int) -> int:
    """Halve `largest` until an epoch has enough steps for the moving statistics.

    >>> [default_batch_size(count, 1024) for count in (60_000, 1_438, 20)]
    [1024, 128, 20]
    """
    size = largest
    while size > _SMALLEST_DEFAULT_BATCH_SIZE and num_samples < size * _FEWEST_DEFAULT_STEPS:
        size //= 2
    return min(size, num_samples)


def default_epochs(steps_per_epoch: int) -> int:
    """Make up for short epochs, so that the moving statistics forget their initial values.

    >>> default_epochs(58), default_epochs(3)
    (10, 34)
    """
    return max(DEFAULT_EPOCHS, math.ceil(DEFAULT_EPOCHS * _FEWEST_DEFAULT_STEPS / steps_per_epoch))


def train(
    model: keras.Model,
    feed: feeds.BatchSource,
    settings: Regimen,
    label: str,
    backups: Path | None = None,
) -> fitting.History:
    """Train a model that returns logits. One that tracks both estimates is tested by each."""
    steps = min(feed.size // settings.batch_size, settings.steps or feed.size)
    if settings.weight_decay:
        for weight in model.trainable_weights:
            weight.regularizer = keras.regularizers.L2(settings.weight_decay / 2)
    model.compile(
        optimizer=keras.optimizers.SGD(
            rate(settings, settings.epochs * steps), settings.sgd_momentum
        ),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
    )
    # TensorFlow traces a step a second time if the first trace creates variables.
    model.optimizer.build(model.trainable_weights)

    def measure(logs: fitting.Measures) -> fitting.Measures:
        measures = {"train_loss": logs["loss"], "train_error": 1 - logs["accuracy"]}
        measures["test_accuracy"] = _accuracy(model, feed, settings)
        if estimates.trackers(model):
            with estimates.by_whitening(model):
                measures["test_accuracy_by_g"] = _accuracy(model, feed, settings)
        return measures

    batches = partial(
        feeds.EpochBatches,
        feed,
        steps=steps,
        batch_size=settings.batch_size,
        seed=settings.seed,
        augment=settings.augment,
    )
    return fitting.fit(model, batches, settings.epochs, measure, label, backups)


def rate(settings: Regimen, total_steps: int) -> Any:
    """The learning rate, or its schedule."""
    first, schedules = settings.learning_rate, keras.optimizers.schedules
    if settings.schedule == "cosine":
        return schedules.CosineDecay(first, total_steps, alpha=_FINAL_COSINE_RATE)
    if not settings.drops:
        return first
    last_steps = [round(share * total_steps) - 1 for share in sorted(settings.drops)]
    rates = [first * settings.drop_factor**count for count in range(len(last_steps) + 1)]
    return schedules.PiecewiseConstantDecay(last_steps, rates)


def examples_tested(available: int, batch_size: int, steps: int | None) -> int:
    return min(available, (steps or available) * max(batch_size, _LEAST_TEST_BATCH))


def _accuracy(model: keras.Model, feed: feeds.BatchSource, settings: Regimen) -> float:
    right = []
    batches = feed.test_batches(max(settings.batch_size, _LEAST_TEST_BATCH))
    for x, y in itertools.islice(batches, settings.steps):
        logits = devices.predict(model, x)
        fitting.check_divergence(logits)
        right.append(logits.argmax(axis=1) == y)
    return float(np.concatenate(right).mean())
