"""One run of a classifier."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from bwkeras._experiments.datasets.feeds import require_images
from bwkeras._experiments.files import Json
from bwkeras._experiments.training import devices, estimates, sgd
from bwkeras._experiments.training.networks import Network
from bwkeras._experiments.training.norms import NormSpec
from bwkeras._experiments.training.runs.workspace import BACKUPS, Workspace, save_model

_BIN_EDGES = np.logspace(-6, 2, 81)


def train_classifier(workspace: Workspace, settings: Json, label: str) -> Json:
    """Train by those of `settings` that are fields of `Network` and `sgd.Regimen`."""
    network, regimen = (
        {field.name: settings[field.name] for field in fields(kind) if field.name in settings}
        for kind in (Network, sgd.Regimen)
    )
    feed, norm = workspace.feed, NormSpec.parse(settings["norm"])
    if network["model"] != "mlp":
        require_images(feed.shape, feed.data.source)
    diversity = settings.get("diversity", False)
    tracker = partial(estimates.TwoEstimates, diversity=diversity)

    def build(**options: Any) -> keras.Model:
        shapes = (feed.shape, feed.num_classes)
        return Network(**network).build(*shapes, norm, feed.scaling(), regimen["seed"], **options)

    def train(folder: Path) -> Json:
        with devices.scope(settings["policy"]) as synchronized:
            model = build(whitening=tracker, synchronized=synchronized)
            history = sgd.train(model, feed, sgd.Regimen(**regimen), label, folder / BACKUPS)
        if history.diverged_in_epoch:
            return vars(history)
        save_model(estimates.copy_weights(model, build()), folder)
        return vars(history) | ({"diversity": _diversity(model)} if diversity else {})

    others = {name: settings[name] for name in ("norm", "image_size", "policy")}
    others |= {"diversity": diversity, "streamed": settings.get("streamed", False)}
    return workspace.result(f"{network['model']}-{norm.name}", network | regimen | others, train)


def _diversity(model: keras.Model) -> Json:
    """The mean and the histogram of δ and δ̃, over the entries of all layers."""
    layers = [layer.diversity() for layer in estimates.trackers(model)]
    summary: Json = {"edges": _BIN_EDGES.tolist()}
    for kind in ("deviation", "normalized"):
        both = np.concatenate([getattr(layer, kind).reshape(2, -1) for layer in layers], axis=1)
        summary[kind] = {
            estimate: {
                "mean": values.mean(),
                "counts": np.histogram(values.clip(*_BIN_EDGES[[0, -1]]), _BIN_EDGES)[0].tolist(),
            }
            for estimate, values in zip(("covariance", "whitening"), both, strict=True)
        }
    return summary
