"""`python -m tests.benchmarks.defaults DATA` trains the default layer beside batch norm.

Both run in Keras's `fit` with Adam, over three seeds, and are scored as `fit` reports. Each run is
saved when it ends, and is not run again while its file exists.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import keras
import numpy as np

from bwkeras._experiments import datasets
from tests.benchmarks.defaults import problems
from tests.benchmarks.defaults.training import NORMS, Task, fit, keeps_up
from tests.benchmarks.timing import table

SEEDS = 3


def tasks(data):
    images = partial(problems.images, data)
    moving = partial(Task, falling=False, also=("recalibrated",))
    settled = partial(Task, falling=True, also=("momentum 0.9",))
    awkward = partial(settled, batch_size=64, epochs=3, rate=3e-3, shuffle=False)

    def few_images():
        problem = images()
        return problem._replace(train=tuple(part[:1600] for part in problem.train))

    return [
        Task("linear regression", problems.linear, 4, 2, True, 3e-3),
        Task("linear regression", problems.linear, 32, 6, True, 1e-2),
        Task("linear regression", problems.linear, 32, 12, False),
        Task("MLP regression", problems.curved, 4, 1, True),
        Task("MLP regression", problems.curved, 8, 2, True),
        Task("MLP regression", problems.curved, 32, 6, False),
        Task("MLP regression", problems.curved, 256, 24, True, 3e-3),
        Task("MLP regression, dropout", partial(problems.curved, 0.2), 32, 6, True),
        Task("MLP regression, dropout", partial(problems.curved, 0.2), 256, 24, True, 3e-3),
        Task("MLP, images", partial(images, "MLP"), 8, 1, True),
        Task("MLP, images", partial(images, "MLP"), 32, 4, False),
        Task("MLP, images, dropout", partial(images, "MLP", 0.2), 256, 12, True),
        Task("Conv1D, waves", problems.waves, 32, 16, False),
        moving("CNN", few_images, 4, 4),
        moving("CNN", images, 64, 4),
        moving("CNN", images, 256, 6, rate=3e-3),
        settled("CNN", few_images, 4, 4),
        settled("CNN", images, 64, 3, rate=3e-3),
        awkward("CNN, brightness alternates", lambda: problems.shaded(images(), 64, 1)),
        awkward("CNN, brightness alternates by five", lambda: problems.shaded(images(), 64, 5)),
        awkward("CNN, last batch of one class", lambda: problems.ending_in_one_class(images(), 64)),
        Task("CNN, denoising", problems.denoising, 8, 4, True, 3e-3),
        Task("new: MLP, digits", problems.digits, 4, 4, True),
        Task("new: MLP, digits, dropout", partial(problems.digits, "MLP", 0.3), 32, 20, False),
        Task("new: MLP, Friedman", problems.friedman, 16, 6, True, 3e-3),
        Task("new: MLP, Friedman", problems.friedman, 128, 30, False),
        Task("new: Conv1D, decay", problems.decay, 16, 6, True),
        Task("new: CNN, digits", partial(problems.digits, "CNN"), 16, 10, True),
    ]


def score(task, problem, norm, seed, folder):
    words = (task.name, task.batch_size, "falling" if task.falling else "constant", norm, seed)
    path = folder / f"{'-'.join(map(str, words)).replace(':', '')}.json"
    if not path.exists():
        path.write_text(json.dumps(fit(task, problem, norm, seed)[1]))
        keras.backend.clear_session()
    return np.mean(json.loads(path.read_text()))


def row(task, folder):
    problem = task.problem()
    means = {
        norm: np.mean([score(task, problem, norm, seed, folder) for seed in range(SEEDS)])
        for norm in task.norms
    }
    ours = means["whitening"]
    behind = [
        norm
        for norm, theirs in means.items()
        if norm != "whitening" and not keeps_up(ours, theirs, norm, problem.is_regression)
    ]
    form = ".4f" if problem.is_regression else ".1f"
    scores = [format(means[norm], form) if norm in means else "" for norm in NORMS]
    rate = f"{task.rate:g}, {'falling' if task.falling else 'constant'}"
    return [task.name, task.batch_size, rate, *scores, ", ".join(behind)]


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.defaults", description=__doc__)
    parser.add_argument("data", metavar="DATA", help="cifar10, or a path as for `bwkeras train`")
    parser.add_argument("--only", default="", help="a part of the names of the tasks to run")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    chosen = [task for task in tasks(datasets.load(arguments.data)) if arguments.only in task.name]
    rows = [row(task, arguments.out) for task in chosen]
    header = ["task", "batch", "rate", *NORMS, "too far behind"]
    table("Validation accuracy in percent, or mean squared error", header, rows)
    sys.exit(any(cells[-1] for cells in rows))


if __name__ == "__main__":
    main()
