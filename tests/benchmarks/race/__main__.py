"""`python -m tests.benchmarks.race DATA` tunes and trains every contender, and then times it.

It takes nearly three hours of CPU time. Each run is saved when it ends, and is not run again. The
steps are timed anew at the end, so leave the machine idle then.
"""

import argparse
from functools import partial
from pathlib import Path

from tests.benchmarks.race import data, plan, report, training
from tests.benchmarks.race.report import Point, shown
from tests.benchmarks.race.shifts import SHIFTS
from tests.benchmarks.race.store import Store
from tests.benchmarks.timing import duration, medians, processor, table

PAIR = ("batch norm", "whitening")


def step_times(runs, train, seconds):
    """The time of a whole step, with its batch's preparation, for each named run."""
    steps = {}
    for name, run in runs.items():
        model = training.network(run.network, run.recipe, train.images)
        steps[name] = partial(next, training.steps(model, train, run._replace(epochs=1000)))
    return medians(steps, seconds)


def finals(store, run, part="test"):
    return [store.final(each)[part] for each in plan.seeded(run)]


def curves(store, network, seconds):
    runs = {name: list(plan.tuned(name, network, store.validation)) for name in plan.CONTENDERS}
    scores = {run: finals(store, run) for each in runs.values() for run in each}
    train = store.parts.train
    times = step_times({name: each[0] for name, each in runs.items()}, train, seconds)

    def point(name, run):
        building = duration(partial(training.network, network, run.recipe, train.images))
        return Point(run, building + run.steps * times[name], scores[run])

    return {name: [point(name, run) for run in each] for name, each in runs.items()}


def race(store, seconds):
    races = {network: curves(store, network, seconds) for network in plan.EPOCHS}
    for network, each in races.items():
        report.print_race(network, each)
    report.draw(races, store.folder / "race.png")


def search(store, seconds):
    runs = plan.variants(store.validation)
    scores = {name: list(map(store.validation, plan.seeded(run))) for name, run in runs.items()}
    times = step_times(runs, store.parts.train, seconds)
    rows = [[name, shown(scores[name]), times[name] / times["none"]] for name in runs]
    table("Changes to the recipe", ["change", "validation, %", "time of a step"], rows)


def overfit(store, _):
    runs = {name: plan.overfitting(name, store.validation) for name in PAIR}
    rows = [
        [name, f"{run.decay:g}", *(shown(finals(store, run, part)) for part in ("train", "test"))]
        for name, run in runs.items()
    ]
    table("Overfitting", ["norm", "decay", "training, %", "test, %"], rows)


def shift(store, _):
    def row(name, change):
        *_, longest = plan.tuned(name, "narrow", store.validation)
        results = [store.shifted(run, change) for run in plan.seeded(longest)]
        return [change, name, *(shown([x[key] for x in results]) for key in ("before", "after"))]

    rows = [row(name, change) for change in SHIFTS for name in PAIR]
    table("Changed test images", ["change", "norm", "test, %", "after recalibrate"], rows)


def stem(store, _):
    rows = [
        [
            name,
            *(
                shown([store.under_noise(x, noise) for x in plan.seeded(run)])
                for noise in (0, 5, 10)
            ),
        ]
        for name, run in plan.stems().items()
    ]
    table("Noise on the test images", ["first layer", "clean, %", "5/255", "10/255"], rows)


PARTS = {part.__name__: part for part in (race, search, overfit, shift, stem)}


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.race", description=__doc__)
    parser.add_argument("data", metavar="DATA", help="cifar10, or a path as for `bwkeras train`")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=30, help="spent on timing each table")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    arguments = parser.parse_args()
    store = Store(arguments.out, data.load(arguments.data))
    print(processor())
    for part in arguments.part:
        PARTS[part](store, arguments.seconds)


if __name__ == "__main__":
    main()
