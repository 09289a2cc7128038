"""The paper's Figure 6: how much the entries of Σ and of G vary from batch to batch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bwref import Diversity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ESTIMATES = {"covariance": "Σ", "whitening": "G"}
KINDS = {"deviation": "δ", "normalized": "normalized δ"}

_EDGES = np.logspace(-6, 2, 81)
_TITLES = {"deviation": "Standard deviation", "normalized": "The same, over the entry's own size"}
_COLORS = {"covariance": "#0072B2", "whitening": "#E69F00"}
_TAIL = 1e-3
"""The share of the entries that may lie beyond each end of a picture."""


def summary(diversities: Mapping[str, Sequence[Diversity]]) -> dict[str, Any]:
    """The mean and the histogram of δ and δ̃, over all entries of each estimate's diversities."""

    def histogram(kind: str, parts: Sequence[Diversity]) -> dict[str, Any]:
        values = np.concatenate([np.ravel(getattr(part, kind)) for part in parts])
        counts, _ = np.histogram(values.clip(*_EDGES[[0, -1]]), _EDGES)
        return {"mean": float(values.mean()), "counts": counts.tolist()}

    return {"edges": _EDGES.tolist()} | {
        kind: {name: histogram(kind, parts) for name, parts in diversities.items()}
        for kind in KINDS
    }


def draw(histograms: Mapping[str, Any], title: str) -> "Figure":
    """A `summary` as a figure."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import LogLocator
    except ModuleNotFoundError as error:
        raise ImportError("Plots need matplotlib: run `pip install matplotlib`") from error

    figure = Figure(figsize=(10, 3.6), dpi=130, layout="constrained")
    figure.suptitle(f"How much each entry varies between batches: {title}", parse_math=False)
    edges = np.array(histograms["edges"])
    for axes, (kind, symbol) in zip(figure.subplots(1, 2), KINDS.items(), strict=True):
        for name, histogram in histograms[kind].items():
            shares = np.array(histogram["counts"]) / sum(histogram["counts"])
            first, last = np.searchsorted(np.cumsum(shares), [_TAIL, 1 - _TAIL])
            label = f"{ESTIMATES[name]}, mean {histogram['mean']:.2g}"
            style = {"label": label, "color": _COLORS[name], "fill": True, "alpha": 0.6}
            axes.stairs(100 * shares[first : last + 1], edges[first : last + 2], **style)
        axes.set(title=_TITLES[kind], xlabel=symbol, ylabel="Entries (%)", xscale="log")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return figure
