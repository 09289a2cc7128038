"""Single training runs, which are described by their settings and never done twice."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers
from PIL import Image

from bwkeras import models, scores
from bwkeras._diversity import ESTIMATES, summary
from bwkeras._experiments import UserError, datasets, files
from bwkeras._experiments.datasets.feeds import BatchSource, EpochBatches, InMemory, require_images
from bwkeras._experiments.datasets.imagenet import Streamed
from bwkeras._experiments.files import Json, versions
from bwkeras._experiments.training import devices, estimates, fitting, sgd
from bwkeras._experiments.training.estimates import TwoEstimates
from bwkeras._experiments.training.norms import NormSpec
from bwkeras.models._parts import CHANNELS_LAST, Parts

FORMAT_VERSION = 1
BACKUPS, MODEL, SAMPLES = "backups", "model.keras", "samples.png"

_GENERATOR_MOMENTUM = 0.99
_GAN_SETTINGS = (
    *("architecture", "width", "discriminator_width", "norm", "recovery", "iterations"),
    *("loss", "learning_rate", "betas", "n_dis", "batch_size", "generator_batch_size"),
    *("epochs", "steps", "image_size", "policy", "seed"),
    *("features", "classifier_steps", "score_samples"),
)


class Workspace:
    """What the runs of one recipe share."""

    def __init__(self, settings: Json) -> None:
        source, side = settings["data"], settings["image_size"]
        if source is None:
            raise UserError("this recipe needs --data, a folder as train/CLASS/* and val/CLASS/*")
        self.feed: BatchSource
        if settings.get("streamed"):
            self.feed = Streamed(datasets.path_of(source), side)
        else:
            self.feed = InMemory(datasets.centered(datasets.load(source)), side)
        self.feed.data.print_notes()
        self.folder = datasets.path_of(settings["runs"])
        files.prepare(self.folder, [], overwrite=False)
        self.scorer: Any = None
        """The `Scorer` of generated images, made when the first GAN is trained."""

    def result(self, name: str, settings: Json, train: Callable[[Path], Json]) -> Json:
        """The stored result of these settings on this data. If there is none, `train(folder)`."""
        identity = {**settings, "data": self.feed.fingerprint, "backend": keras.backend.backend()}
        key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
        folder = self.folder / f"{name}-seed{settings['seed']}-{key}"
        if not (path := folder / "result.json").exists():
            (folder / BACKUPS).mkdir(parents=True, exist_ok=True)
            result = train(folder)
            header = {
                "format_version": FORMAT_VERSION,
                "settings": identity,
                "versions": versions(),
                "status": "diverged" if result["diverged_in_epoch"] else "finished",
            }
            files.write_json(path, header | result)
            shutil.rmtree(folder / BACKUPS)
        try:
            return {**json.loads(path.read_bytes()), "folder": str(folder)}
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}): delete it to train again") from error


def train_classifier(workspace: Workspace, settings: Json, label: str) -> Json:
    """Train by the `settings` that are fields of `sgd.Network` and `sgd.Regimen`."""
    network, regimen = (
        {field.name: settings[field.name] for field in fields(kind) if field.name in settings}
        for kind in (sgd.Network, sgd.Regimen)
    )
    feed, norm = workspace.feed, NormSpec.parse(settings["norm"])
    if network["model"] != "mlp":
        require_images(feed.shape, feed.data.source)
    diversity = settings.get("diversity", False)
    tracker = partial(TwoEstimates, diversity=diversity)

    def build(**options: Any) -> keras.Model:
        arguments = (feed.shape, feed.num_classes, norm, feed.scaling(), regimen["seed"])
        return sgd.Network(**network).build(*arguments, **options)

    def train(folder: Path) -> Json:
        with devices.scope(settings["policy"]) as synchronized:
            model = build(whitening=tracker, synchronized=synchronized)
            history = sgd.train(model, feed, sgd.Regimen(**regimen), label, folder / BACKUPS)
        if history.diverged_in_epoch:
            return vars(history)
        files.write(folder / MODEL, estimates.copy_weights(model, build()).save)
        return vars(history) | ({"diversity": _diversity(model)} if diversity else {})

    others = {name: settings[name] for name in ("norm", "image_size", "policy")}
    others |= {"diversity": diversity, "streamed": settings.get("streamed", False)}
    return workspace.result(f"{network['model']}-{norm.name}", network | regimen | others, train)


def _diversity(model: keras.Model) -> Json:
    """Over the entries of all layers."""
    found = [layer.diversities() for layer in estimates.trackers(model)]
    return summary({name: [each[name] for each in found] for name in ESTIMATES})


def train_gan(workspace: Workspace, settings: Json, label: str) -> Json:
    """Train by `_GAN_SETTINGS`. The recovery `conditional` makes the GAN class-conditional."""
    own = {name: settings[name] for name in _GAN_SETTINGS}
    name = f"{own['architecture']}-{own['norm']}-{own['recovery']}"
    return workspace.result(name, own, partial(_fit_gan, workspace, own, label))


def _fit_gan(workspace: Workspace, settings: Json, label: str, folder: Path) -> Json:
    feed = _in_unit_range(workspace.feed)
    if workspace.scorer is None:  # Before training, since it may fail.
        real = feed.data.train.x
        chosen = np.random.default_rng(0).permutation(len(real))[: settings["score_samples"]]
        workspace.scorer = scores.Scorer(real[chosen], _feature_network(workspace, settings))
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
    picture = Image.fromarray(grid if grid.shape[-1] == 3 else grid[..., 0])
    files.write(folder / SAMPLES, picture.save)
    generator = estimates.copy_weights(gan.generator, _generator(feed, settings))
    files.write(folder / MODEL, generator.save)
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
        momentum=_GENERATOR_MOMENTUM,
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


def _feature_network(workspace: Workspace, settings: Json) -> keras.Model:
    """The model that scores a GAN: from images in [−1, 1] to features and class probabilities."""
    if settings["features"] == "classifier":
        return _feature_classifier(workspace, settings)
    try:
        return scores.inception_v3(workspace.feed.shape[-1])
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise UserError(
            f"could not load InceptionV3 ({error}); check the connection, or pass "
            "--features classifier for scores that are not comparable with the paper's"
        ) from error


def _feature_classifier(workspace: Workspace, settings: Json) -> keras.Model:
    feed, steps = workspace.feed, settings["classifier_steps"]
    batch_size = sgd.default_batch_size(feed.size, 128)
    epochs = -(-steps // (feed.size // batch_size))
    regimen = sgd.Regimen(epochs, batch_size, 0.05, 0, 0.9, schedule="cosine", steps=steps)

    def train(folder: Path) -> Json:
        parts, inputs = Parts(0), keras.Input(feed.shape)
        x = scaled = feed.scaling()(inputs)
        for filters, strides in ((16, 1), (32, 2), (64, 2)):
            x = layers.ReLU()(NormSpec.parse("bn").layer()(parts.convolve(x, filters, 3, strides)))
        x = layers.Flatten(**CHANNELS_LAST)(x)
        features = parts.dense(x.shape[-1], 128, activation="relu")(x)
        logits = parts.logits(128, feed.num_classes)(features)
        model = keras.Model(inputs, logits)
        history = sgd.train(model, feed, regimen, "feature classifier", folder / BACKUPS)
        files.write(folder / MODEL, keras.Model(scaled, [features, layers.Softmax()(logits)]).save)
        return vars(history)

    result = workspace.result("features", {**vars(regimen), "shape": feed.shape}, train)
    if result["diverged_in_epoch"]:
        raise UserError("the feature classifier diverged on this data: pass --features inception")
    return keras.saving.load_model(Path(result["folder"], MODEL))
