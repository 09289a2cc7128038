"""One run of a GAN, and its scores."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from PIL import Image

from bwkeras import models, scores
from bwkeras._experiments import files
from bwkeras._experiments.datasets.feeds import BatchSource, EpochBatches, InMemory
from bwkeras._experiments.files import Json
from bwkeras._experiments.training import devices, estimates, fitting
from bwkeras._experiments.training.estimates import TwoEstimates
from bwkeras._experiments.training.norms import NormSpec
from bwkeras._experiments.training.runs import features
from bwkeras._experiments.training.runs.workspace import BACKUPS, Workspace, save_model

SAMPLES = "samples.png"
_MOMENTUM = 0.99
_SETTINGS = (
    *("architecture", "width", "discriminator_width", "norm", "recovery", "iterations"),
    *("loss", "learning_rate", "betas", "n_dis", "batch_size", "generator_batch_size"),
    *("epochs", "steps", "image_size", "policy", "seed"),
    *("features", "classifier_steps", "score_samples"),
)


def train_gan(workspace: Workspace, settings: Json, label: str) -> Json:
    """Train by `_SETTINGS`. The recovery `conditional` makes the GAN class-conditional."""
    own = {name: settings[name] for name in _SETTINGS}
    name = f"{own['architecture']}-{own['norm']}-{own['recovery']}"
    return workspace.result(name, own, lambda folder: _train(workspace, own, label, folder))


def _train(workspace: Workspace, settings: Json, label: str, folder: Path) -> Json:
    feed = _in_unit_range(workspace.feed)
    if workspace.scorer is None:  # Before training, since it may fail.
        real = feed.data.train.x
        chosen = np.random.default_rng(0).permutation(len(real))[: settings["score_samples"]]
        workspace.scorer = scores.Scorer(real[chosen], features.network(workspace, settings))
    epochs, steps, seed = (settings[name] for name in ("epochs", "steps", "seed"))
    batch_size = settings["batch_size"] * settings["n_dis"]
    batches = partial(EpochBatches, feed, steps=steps, batch_size=batch_size, seed=seed)
    with devices.scope(settings["policy"]) as synchronized:
        gan = _gan(feed, settings, synchronized)
        history = fitting.fit(gan, batches, epochs, dict, label, folder / BACKUPS)
    if history.diverged_in_epoch:
        return vars(history)
    try:
        result = _score(gan, workspace, settings)
    except fitting.Diverged:
        return {**vars(history), "diverged_in_epoch": epochs}
    grid = gan.sample_grid(min(feed.num_classes, 10) if gan.conditional else 10, 10)
    with files.replacing(folder / SAMPLES) as path:
        Image.fromarray(grid if grid.shape[-1] == 3 else grid[..., 0]).save(path)
    save_model(estimates.copy_weights(gan.generator, _generator(feed, settings)), folder)
    return {**vars(history), **result}


def _in_unit_range(feed: BatchSource) -> InMemory:
    """The training images in [−1, 1], as a generator makes them."""
    scaling, train = feed.scaling(), feed.data.train
    x = train.x.astype(np.float32) * scaling.scale + scaling.offset
    return InMemory(replace(feed.data, train=replace(train, x=x)))


def _num_classes(feed: BatchSource, settings: Json) -> int | None:
    return feed.num_classes if settings["recovery"] == "conditional" else None


def _generator(feed: BatchSource, settings: Json, **options: Any) -> keras.Model:
    num_classes = _num_classes(feed, settings)
    norm = partial(
        NormSpec.parse(settings["norm"]).layer,
        None if num_classes else settings["recovery"],
        momentum=_MOMENTUM,
        iterations=settings["iterations"],
        **options,
    )
    shared = {name: settings[name] for name in ("architecture", "width", "seed")}
    return models.generator(feed.shape, norm, num_classes=num_classes, **shared)


def _gan(feed: BatchSource, settings: Json, synchronized: bool) -> models.GAN:
    discriminator = models.discriminator(
        feed.shape,
        architecture=settings["architecture"],
        width=settings["discriminator_width"],
        num_classes=_num_classes(feed, settings),
        seed=settings["seed"] + 2**20,
    )
    tracked = _generator(feed, settings, whitening=TwoEstimates, synchronized=synchronized)
    names = ("n_dis", "batch_size", "generator_batch_size", "seed")
    gan = models.GAN(tracked, discriminator, **{name: settings[name] for name in names})

    def adam(updates_per_step: int) -> keras.Optimizer:
        updates = settings["epochs"] * settings["steps"] * updates_per_step
        rate = keras.optimizers.schedules.PolynomialDecay(settings["learning_rate"], updates, 0.0)
        return keras.optimizers.Adam(rate, *map(float, settings["betas"]))

    gan.compile(adam(1), adam(settings["n_dis"]), settings["loss"])
    return gan


def _score(gan: models.GAN, workspace: Workspace, settings: Json) -> Json:
    count = settings["score_samples"]
    classes = workspace.feed.data.train.y
    labels = np.random.default_rng(0).choice(classes, count).tolist() if gan.conditional else None

    def score() -> Json:
        images = gan.sample(count, labels)
        fitting.check_divergence(images)
        return dict(workspace.scorer(images, splits=min(10, count))._asdict())

    result = score()
    if estimates.trackers(gan.generator):
        with estimates.by_whitening(gan.generator):
            result["fid_by_g"] = score()["fid"]
    return result
