"""The training curves of a comparison."""

from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from bwkeras.experiments.results import Comparison

# Okabe and Ito's palette, which colour-blind readers can tell apart. Seven colours against
# five markers repeat only after 35 curves.
_COLORS = ("#000000", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
_MARKERS = "os^Dv"


def curves(comparison: Comparison) -> Figure:
    """Draw training error and test accuracy by epoch, one line a norm."""
    figure = Figure(figsize=(10, 4), dpi=130, layout="constrained")
    error_axes, accuracy_axes = figure.subplots(1, 2, sharex=True)
    settings = comparison.settings
    for (norm, history), color, marker in zip(
        comparison.histories.items(), cycle(_COLORS), cycle(_MARKERS)
    ):
        label = norm.name.upper().replace("ITN", "ItN")
        if history.diverged_in_epoch is not None:
            label += f" (diverged in epoch {history.diverged_in_epoch})"
        numbers = [epoch.epoch for epoch in history.epochs]
        for axes, values in (
            (error_axes, [epoch.train_error for epoch in history.epochs]),
            (accuracy_axes, [epoch.test_accuracy for epoch in history.epochs]),
        ):
            axes.plot(
                numbers,
                values,
                label=label,
                color=color,
                marker=marker,
                markersize=4,
                clip_on=False,
                in_layout=False,  # An unclipped empty curve would collapse the layout.
                markevery=max(1, settings.epochs // 30),
            )
    for axes, title in ((error_axes, "Training error"), (accuracy_axes, "Test accuracy")):
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(
            MaxNLocator(12, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    error_axes.set_ylim(bottom=0)
    error_axes.legend(frameon=False)
    figure.suptitle(
        f"MLP on {comparison.data.name}: SGD at rate {settings.learning_rate:g}, "
        f"batch {settings.batch_size}",
        parse_math=False,
    )
    return figure
