"""Runs that are saved as they end, and never made twice."""

import hashlib
import json
import time

import torch

import bwref
from tests.benchmarks.race import shifts, training
from tests.benchmarks.race.data import accuracy


def remembered(path, compute):
    """The dictionary in ``path``. If there is none yet, ``compute`` gives it."""
    if not path.exists():
        result = {"version": bwref.__version__, **compute()}
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(result))
        unfinished.replace(path)
    return json.loads(path.read_text())


class Store:
    def __init__(self, folder, parts):
        self.folder, self.parts = folder, parts
        folder.mkdir(parents=True, exist_ok=True)

    def validation(self, run):
        return remembered(self._path(run, "json"), lambda: self._train(run))["validation"]

    def final(self, run):
        """The accuracies on the test and the training images. Ask only for a tuned run's."""
        self.validation(run)
        return remembered(self._path(run, "final.json"), lambda: self._test(run))

    def shifted(self, run, name):
        """The test accuracy under one of `SHIFTS`."""
        self.validation(run)
        return remembered(
            self._path(run, f"{name}.json"),
            lambda: shifts.before_and_after(self._model(run), self.parts, shifts.SHIFTS[name]),
        )

    def under_noise(self, run, deviation):
        """The test accuracy with noise of this deviation, in grey levels."""
        self.validation(run)
        test = self.parts.test._replace(images=shifts.noisy(self.parts.test.images, deviation))
        return accuracy(self._model(run), test, training.scaled)

    def _path(self, run, suffix):
        key = hashlib.sha256(json.dumps(run).encode()).hexdigest()[:12]
        return self.folder / f"{run.network}-{key}.{suffix}"

    def _train(self, run):
        start = time.process_time()
        model = training.trained(run, self.parts.train)
        seconds = time.process_time() - start
        torch.save(model.state_dict(), self._path(run, "pt"))
        score = accuracy(model, self.parts.validation, training.scaled)
        print(f"{json.dumps(run)}: {score:.1f}% after {seconds:.0f} s of CPU time", flush=True)
        return {"run": run, "validation": score, "cpu_seconds": seconds}

    def _model(self, run):
        model = training.network(run.network, run.recipe, self.parts.train.images)
        model.load_state_dict(torch.load(self._path(run, "pt")))
        return model

    def _test(self, run):
        model = self._model(run)
        parts = {"test": self.parts.test, "train": self.parts.train.first(2500)}
        return {name: accuracy(model, part, training.scaled) for name, part in parts.items()}
