"""From tuned runs to the race's tables and its picture."""

from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from tests.benchmarks.race.training import Run
from tests.benchmarks.timing import table


class Point(NamedTuple):
    """A tuned schedule's seconds, and each seed's test accuracy."""

    run: Run
    seconds: float
    scores: list

    @property
    def mean(self):
        return fmean(self.scores)


def shown(scores):
    """The mean, and half of the range."""
    return f"{fmean(scores):.1f} ± {(max(scores) - min(scores)) / 2:.1f}"


def seconds_to_reach(curve, target):
    """Between two of the (seconds, accuracy) pairs, the accuracy is taken as linear in log time."""
    for (early, low), (late, high) in pairwise(curve):
        if low < target <= high:
            return early * (late / early) ** ((target - low) / (high - low))
    return None


def print_race(network, curves):
    """``curves`` has each contender's points, shortest first. The first contender is the bar."""
    bars = next(iter(curves.values()))[1:]
    header = ["contender", "epochs", "rate", "decay", "seconds", "test, %"]
    rows = [
        [name, x.run.epochs, f"{x.run.rate:g}", f"{x.run.decay:g}", x.seconds, shown(x.scores)]
        for name, points in curves.items()
        for x in points
    ]
    table(f"The {network} CNN", header, rows)

    def share(points, bar):
        if points[0].mean >= bar.mean:
            return f"under {points[0].seconds / bar.seconds:.2f}"
        seconds = seconds_to_reach([(x.seconds, x.mean) for x in points], bar.mean)
        return seconds / bar.seconds if seconds else "not reached"

    header = ["contender", *(f"{bar.run.epochs} epochs, {bar.mean:.1f}%" for bar in bars)]
    rows = [[name, *(share(points, bar) for bar in bars)] for name, points in curves.items()]
    table("The time to batch norm's accuracy, over batch norm's own", header, rows[1:])


def draw(races, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (network, curves) in zip(figure.subplots(1, len(races)), races.items(), strict=True):
        for name, points in curves.items():
            recipe = points[0].run.recipe
            color = "tab:orange" if recipe.whitened else "tab:green" if recipe.patches else "black"
            style = "s--" if recipe.optimizer == "muon" else "o-"
            seconds = [x.seconds for x in points]
            axes.plot(seconds, [x.mean for x in points], style, color=color, label=name)
            ends = ([end(x.scores) for x in points] for end in (min, max))
            axes.vlines(seconds, *ends, color=color)
        axes.set(title=f"{network.title()} CNN", xscale="log", xlabel="Seconds of training")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Test accuracy on CIFAR-10 (%)")
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)
