"""A comparison as a figure."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from bwref._tools.comparison.runs import Best, Run, by_factor, final_score, longest


def draw(runs: Sequence[Run], best: Mapping[str, Best], metric: str, target: float) -> Figure:
    figure = Figure(figsize=(11, 3.6), dpi=130, layout="constrained")
    rates, steps, seconds = figure.subplots(1, 3)
    lines = []
    for index, (name, each) in enumerate(best.items()):
        grid, style = by_factor(runs, name), {"color": f"C{index}", "marker": "o", "markersize": 3}
        tried = [own[0].learning_rate for own in grid.values()]
        lines += rates.plot(tried, list(map(final_score, grid.values())), **style)
        if each.seeds:
            taken = np.array(longest(grid[each.rate_factor]).steps)
            steps.plot(taken, each.scores, **style)
            seconds.plot(taken * each.seconds_per_step, each.scores, **style)
    rates.set(xlabel="Learning rate", xscale="log", title="After the last epoch")
    rates.set_ylabel(f"Validation {metric}", parse_math=False)
    for axes, label in ((steps, "Steps"), (seconds, "Seconds of training")):
        axes.set(xlabel=label, title="At the best rate")
        axes.axhline(target, color="grey", linestyle="--", linewidth=1)
    for axes in (rates, steps, seconds):
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(lines, best, loc="outside right center", frameon=False).get_texts():
        text.set_parse_math(False)
    return figure
