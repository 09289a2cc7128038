"""What is compared on which tasks."""

from typing import NamedTuple

import keras

import bwkeras
from tests.benchmarks.gauntlet.tasks import TASKS

# `layers` holds positions among the model's norms.
CANDIDATES = {
    "itn": {},
    "first": {"layers": [0]},
    "last": {"layers": [-1]},
    "itn-16": {"group_size": 16},
    "3 iterations": {"iterations": 3},
    "8 iterations": {"iterations": 8},
    "zca-16": {"method": "zca", "group_size": 16},
    "cholesky-16": {"method": "cholesky", "group_size": 16},
    "ends": {"layers": [0, -1]},
    "itn-36": {"group_size": 36},
    "itn-72": {"group_size": 72},
}


class Study(NamedTuple):
    tasks: tuple
    candidates: tuple
    factors: tuple | None = None  # None for each task's own
    seeds: int = 3


STUDIES = {
    "gauntlet": Study(tuple(TASKS)[:7], ("itn", "ends")),
    "search": Study(("mlp", "cnn", "text"), tuple(CANDIDATES)[:8], (1 / 3, 1, 3), 2),
    "batches": Study(("mlp-16", "mlp-8"), ("itn",)),
    "ragged": Study(("mlp-72",), ("itn", "itn-36", "itn-72")),
}


def in_batches(x, y):
    """Large and all of one size, which is quickest to score."""
    size = min(1000, len(x))
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x) - size + 1, size)]


def run(study, name, source, epochs=None):
    task = TASKS[name]
    training, validation, test = task.data(source)
    model = task.model(len(training[0]), epochs or task.epochs)
    norms = [x.name for x in model.layers if isinstance(x, keras.layers.BatchNormalization)]

    def arguments(layers=None, **others):
        return {"layers": layers and [norms[index] for index in layers], "method": "itn", **others}

    return bwkeras.compare(
        model,
        training,
        in_batches(*validation),
        epochs=epochs or task.epochs,
        batch_size=task.batch_size,
        candidates={each: arguments(**CANDIDATES[each]) for each in study.candidates},
        rate_factors=study.factors or task.factors,
        seeds=study.seeds,
        test_data=in_batches(*test),
    )
