"""A diagnosis as a figure, one row per layer."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from bwref._tools.diagnosis.advice import judged
from bwref._tools.diagnosis.findings import SHIFT_LIMIT, LayerReport
from bwref._tools.diagnosis.observer import GROUP_SIZES

_LONGEST_LABEL = 36


def draw(layers: Sequence[LayerReport], max_noise: float) -> Figure:
    figure = Figure(figsize=(11, 1.9 + 0.3 * len(layers)), dpi=130, layout="constrained")
    condition, shift, noise = figure.subplots(1, 3, sharey=True)
    rows = range(len(layers))

    condition.plot(
        [layer.condition_before for layer in layers], rows, "ko", label="before the norm"
    )
    condition.plot([layer.condition_after for layer in layers], rows, "C0x", label="after it")
    condition.set(title="Condition number", xscale="log")

    shift.plot([layer.variance_shift for layer in layers], rows, "ko", label="moving against real")
    shift.plot(
        [layer.dropout_shift for layer in layers], rows, "C3x", label="dropout on against off"
    )
    shift.axvline(SHIFT_LIMIT, color="grey", linestyle="--")
    shift.set(title="Variance shift")

    noises = [[each.relative_snd for each in judged(layer.candidates)] for layer in layers]
    for index, (size, marker) in enumerate(zip(GROUP_SIZES, "os^D", strict=True)):
        # A layer narrower than the group has one group of all its features.
        values = [own[index] if index < len(own) else float("nan") for own in noises]
        noise.plot(values, rows, marker, fillstyle="none", label=str(size))
    noise.axvline(max_noise, color="grey", linestyle="--")
    noise.set(title="ItN's relative SND by group size")
    noise.set_xlim(left=0)

    names = [
        layer.name if len(layer.name) <= _LONGEST_LABEL else "…" + layer.name[1 - _LONGEST_LABEL :]
        for layer in layers
    ]
    condition.set_yticks(rows, names, parse_math=False)
    condition.set_ylim(len(layers) - 0.5, -0.5)
    for axes in (condition, shift, noise):
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(
            frameon=False,
            ncols=4,
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            borderaxespad=2,
            fontsize="small",
            columnspacing=1,
            handletextpad=0.1,
        )
    return figure
