"""The race's runs and their scores, kept in a folder."""

import hashlib
import json
import time

import keras
import numpy as np

import bwref
from tests.benchmarks.race import shifts, training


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

    def test(self, run):
        """Ask only for a tuned run's."""

        def score():
            return {"test": training.accuracy(self._model(run), self.parts.test)}

        return remembered(self._path(run, "test.json"), score)["test"]

    def shifted(self, run, name):
        """The test accuracy under one of `SHIFTS`."""
        return remembered(
            self._path(run, f"{name}.json"),
            lambda: shifts.before_and_after(self._model(run), self.parts, shifts.SHIFTS[name]),
        )

    def _path(self, run, suffix):
        key = hashlib.sha256(json.dumps(run).encode()).hexdigest()[:12]
        return self.folder / f"{run.network}-{key}.{suffix}"

    def _train(self, run):
        keras.backend.clear_session()
        start = time.process_time()
        model = training.trained(run, self.parts.train)
        seconds = time.process_time() - start
        np.savez(self._path(run, "npz"), *model.get_weights())
        score = training.accuracy(model, self.parts.validation)
        print(f"{json.dumps(run)}: {score:.1f}% after {seconds:.0f} s of CPU time", flush=True)
        return {"run": run, "validation": score, "cpu_seconds": seconds}

    def _model(self, run):
        self.validation(run)
        model = training.network(run.network, run.recipe, self.parts.train.images)
        with np.load(self._path(run, "npz")) as weights:
            model.set_weights(list(weights.values()))
        return model
