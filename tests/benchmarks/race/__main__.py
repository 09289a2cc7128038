"""`python -m tests.benchmarks.race DATA` tunes and trains every contender, and then times it.

It takes nearly two hours of CPU time. Each run is saved when it ends, and is not run again. The
steps are timed anew at the end, so leave the machine idle then.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

from tests.benchmarks.race import data, plan, report, training
from tests.benchmarks.race.report import Point, shown
from tests.benchmarks.race.shifts import SHIFTS
from tests.benchmarks.race.store import Store
from tests.benchmarks.timing import duration, medians, processor, table

TIMED_STEPS = 60


def fit_times(runs, train, seconds):
    """For each named run, the seconds until its first step has ended, and those of a later step.

    The first hold the building and the tracing. The second are of `fit` as a whole, with its data.
    """

    def start(name):
        models[name] = training.compiled(runs[name], train)
        fit(name, 1)

    def fit(name, steps):
        models[name].fit(batches.take(steps), shuffle=False, verbose=0)

    models, batches = {}, training.batches(train, next(iter(runs.values())))
    starts = [{name: duration(partial(start, name)) for name in runs} for _ in range(3)]
    calls = {(name, n): partial(fit, name, n) for name in runs for n in (1, 1 + TIMED_STEPS)}
    times = medians(calls, seconds, rounds=5, settle=False)
    return {
        name: (
            median(each[name] for each in starts),
            (times[name, 1 + TIMED_STEPS] - times[name, 1]) / TIMED_STEPS,
        )
        for name in runs
    }


def curves(store, network, seconds):
    runs = {name: list(plan.tuned(name, network, store.validation)) for name in plan.CONTENDERS}
    scores = {run: list(map(store.test, plan.seeded(run))) for x in runs.values() for run in x}
    train = store.parts.train
    times = fit_times({name: each[0] for name, each in runs.items()}, train, seconds)
    rows = [[name, start, 1e3 * step] for name, (start, step) in times.items()]
    table(f"Times of the {network} CNN", ["contender", "start, s", "step, ms"], rows)

    def point(name, run):
        start, step = times[name]
        return Point(run, start + training.steps_of(run, train) * step, scores[run])

    return {name: [point(name, run) for run in each] for name, each in runs.items()}


def race(store, seconds):
    races = {network: curves(store, network, seconds) for network in plan.EPOCHS}
    for network, each in races.items():
        report.print_race(network, each)
    report.draw(races, store.folder / "race.png")


def shift(store, _):
    def row(name):
        *_, longest = plan.tuned(name, "narrow", store.validation)
        results = [[store.shifted(run, each) for run in plan.seeded(longest)] for each in SHIFTS]
        cells = [
            " → ".join(shown([x[key] for x in seeds]) for key in ("before", "after"))
            for seeds in results
        ]
        return [name, *cells]

    names = [name for name, each in plan.CONTENDERS.items() if each.recipe.optimizer == "sgd"]
    table(
        "Changed test images, before and after recalibrate", ["contender", *SHIFTS], map(row, names)
    )


PARTS = {part.__name__: part for part in (race, shift)}


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.race", description=__doc__)
    parser.add_argument("data", metavar="DATA", help="cifar10, or a path as for `bwkeras train`")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=60, help="spent on timing each network")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    arguments = parser.parse_args()
    store = Store(arguments.out, data.load(arguments.data))
    print(processor())
    for part in arguments.part:
        PARTS[part](store, arguments.seconds)


if __name__ == "__main__":
    main()
