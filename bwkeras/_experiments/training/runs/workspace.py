"""The data of a recipe, and the folder in which its runs are kept."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from bwkeras._experiments import datasets, files
from bwkeras._experiments.datasets.feeds import BatchSource, InMemory
from bwkeras._experiments.datasets.imagenet import Streamed
from bwkeras._experiments.errors import UserError
from bwkeras._experiments.files import Json, versions

FORMAT_VERSION = 1
BACKUPS, MODEL = "backups", "model.keras"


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
            }
            status = "diverged" if result["diverged_in_epoch"] else "finished"
            files.write_json(path, {**header, "status": status, **result})
            shutil.rmtree(folder / BACKUPS)
        try:
            return {**json.loads(path.read_bytes()), "folder": str(folder)}
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}): delete it to train again") from error


def save_model(model: keras.Model, folder: Path) -> None:
    with files.replacing(folder / MODEL) as path:
        model.save(path)
