"""The look that the commands' figures share, and the kinds of plot that several use."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bwkeras._experiments.files import Json

# Okabe and Ito's palette, which colour-blind readers can tell apart. Seven colours against
# five markers repeat only after 35 curves.
COLORS = ("#000000", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
MARKERS = "os^Dv"
LEAST_ERROR = 0.01
"""In percent. A smaller error counts as this one, since a logarithm cannot take zero."""

LEGEND_BESIDE: Json = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}


def panels(count: int, **shared: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure with a row of `count` axes."""
    figure = Figure(figsize=(10 if count < 3 else 13, 4), dpi=130, layout="constrained")
    row = list(figure.subplots(1, count, squeeze=False, **shared)[0])
    for axes in row:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def training_curves(runs: dict[str, list[Json]]) -> Figure:
    """Training and test error by epoch. `runs` has each label's results, one a seed."""
    figure, (left, right) = panels(2, sharex=True)
    draw_curves(left, runs, runs, "train_error", "Training")
    draw_curves(right, runs, runs, "test_accuracy", "Testing")
    right.legend(**LEGEND_BESIDE)
    return figure


def draw_curves(
    axes: Axes, runs: dict[str, list[Json]], labels: Iterable[str], field: str, title: str
) -> None:
    """For each of `labels`, the mean error by epoch, in a band from the least seed to the largest.

    `field` is `train_error` or `test_accuracy`.
    """
    styles = dict(zip(runs, zip(cycle(COLORS), cycle(MARKERS)), strict=False))
    for label in labels:
        results, (color, marker) = runs[label], styles[label]
        count = min(len(run["epochs"]) for run in results)
        epochs = range(1, count + 1)
        curves = np.array([[100 * e[field] for e in run["epochs"][:count]] for run in results])
        curves = np.maximum(100 - curves if field == "test_accuracy" else curves, LEAST_ERROR)
        name = label + (" (diverged)" if any(run["diverged_in_epoch"] for run in results) else "")
        markers: Json = {"marker": marker, "markersize": 4, "markevery": 1 + count // 16}
        axes.plot(epochs, curves.mean(0), label=name, color=color, **markers)
        axes.fill_between(epochs, curves.min(0), curves.max(0), color=color, alpha=0.15, lw=0)
    ylabel = "Test error (%)" if field == "test_accuracy" else "Training error (%)"
    axes.set(title=title, xlabel="Epoch", ylabel=ylabel, yscale="log")
    if not any(np.size(line.get_ydata()) for line in axes.lines):  # Every run diverged at once.
        axes.set_ylim(1, 100)
    low, high = axes.get_ylim()
    axes.yaxis.set_major_formatter(lambda x, _: f"{'≤ ' * bool(np.isclose(x, LEAST_ERROR))}{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}" if high < 12 * low else "")
    axes.locator_params("x", integer=True, min_n_ticks=1)


def draw_points(
    axes: Axes, labels: Sequence[str], series: dict[str, list[Sequence[float]]], **names: Any
) -> None:
    """A column for each label, with a point for each value of each series."""
    for index, (name, columns) in enumerate(series.items()):
        shift = 0.5 * (index - (len(series) - 1) / 2) / len(series)
        places = [place + shift for place, column in enumerate(columns) for _ in column]
        style: Json = {"color": COLORS[index + 1], "marker": MARKERS[index], "alpha": 0.75}
        axes.plot(places, np.concatenate(columns), linestyle="none", label=name, **style)
    axes.set_xticks(range(len(labels)), labels, rotation=45 * (len(labels) > 6))
    axes.set(xlim=(-0.6, len(labels) - 0.4), **names)
    if len(series) > 1:
        axes.legend()  # Without its frame, the markers would pass for results.
