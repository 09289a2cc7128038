"""Figures 3, 5 and 6: the MLP, by method and by what is estimated for inference."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bwkeras._experiments.recipes import scales, trained
from bwkeras._experiments.recipes.base import Claim, Json, Table
from bwkeras._experiments.recipes.style import (
    COLORS,
    LEGEND_BESIDE,
    draw_curves,
    draw_points,
    panels,
)
from bwkeras._experiments.training.norms import title

_FULL = ["BN", "PCA", "ZCA", "CD"]
_ESTIMATES = {"covariance": "Σ", "whitening": "G"}
_DIVERSITIES = {"deviation": "δ", "normalized": "normalized δ"}


def _methods(settings: Json) -> trained.Plan:
    names = [*_FULL, *(f"{method}-{settings['group_size']}" for method in _FULL[1:])]
    return {name: {"model": "mlp", "norm": name.lower()} for name in names}


def _method_claims(numbers: Json) -> list[Claim]:
    *_, zca, cd = numbers["runs"]
    pairs = {
        "Of the full whitenings ZCA trains best, and PCA worst": [("ZCA", "CD"), ("CD", "PCA")],
        "BN trains better than full ZCA": [("BN", "ZCA")],
        "In groups, ZCA and CD train better than BN": [(zca, "BN"), (cd, "BN")],
    }
    return [trained.better(claim, numbers, "train_error", each) for claim, each in pairs.items()]


def _draw_methods(numbers: Json) -> Figure:
    runs, (figure, row) = numbers["runs"], panels(2, sharey=True)
    shown = {"Full whitening": _FULL, "In groups": ["BN", *(x for x in runs if x not in _FULL)]}
    for axes, (name, labels) in zip(row, shown.items(), strict=True):
        draw_curves(axes, runs, labels, "train_error", name)
        axes.legend(**LEGEND_BESIDE)
    return figure


def _sizes(settings: Json) -> trained.Plan:
    sizes = product(("zca", "cd"), sorted(settings["widths"]), sorted(settings["batch_sizes"]))
    return {
        f"{title(norm)}, width {width}, batch {size}": {
            "model": "mlp",
            "norm": norm,
            "width": width,
            "batch_size": size,
            "diversity": True,
        }
        for norm, width, size in sizes
    }


def _grid(numbers: Json, norm: str) -> dict[tuple[int, int], trained.Values]:
    """By how much Σ tests better than G under `norm`, for each width and batch size."""
    return {
        (used["width"], used["batch_size"]): trained.gains(numbers, label)
        for label, results in numbers["runs"].items()
        if (used := results[0]["settings"])["norm"] == norm
    }


def _size_claims(numbers: Json) -> list[Claim]:
    zca, cd = (_grid(numbers, norm) for norm in ("zca", "cd"))
    widths, sizes = zip(*zca, strict=True)
    hard, easy = zca[max(widths), min(sizes)], zca[min(widths), max(sizes)]
    means = [np.mean(list(grid.values()), axis=0).tolist() for grid in (zca, cd)]
    return [
        trained.covariance_wins(
            "Estimating Σ tests better than estimating G", numbers, list(numbers["runs"])
        ),
        Claim(
            "ZCA gains more from Σ in wide layers with small batches",
            trained.exceeds(hard, easy),
            f"{trained.shown(hard)} points, against {trained.shown(easy)} at the other extreme",
        ),
        Claim(
            "CD gains less from Σ than ZCA does",
            trained.exceeds(*means),
            "mean points: ZCA {}, CD {}".format(*map(trained.shown, means)),
        ),
    ]


def _size_table(numbers: Json) -> Table:
    zca, cd = (_grid(numbers, norm) for norm in ("zca", "cd"))
    rows = [[*map(str, key), trained.shown(zca[key]), trained.shown(cd[key])] for key in zca]
    return [["width", "batch", "ZCA: Σ − G, points", "CD: Σ − G, points"], *rows]


def _draw_sizes(numbers: Json) -> Figure:
    figure, row = panels(2, sharey=True)
    for axes, norm in zip(row, ("zca", "cd"), strict=True):
        grid = _grid(numbers, norm)
        widths, sizes = (sorted(set(each)) for each in zip(*grid, strict=True))
        series = {f"batch {size}": [grid[width, size] for width in widths] for size in sizes}
        names = {"title": title(norm), "xlabel": "Width", "ylabel": "Test accuracy, Σ − G (points)"}
        draw_points(axes, list(map(str, widths)), series, **names)
        axes.axhline(0, color="black", linewidth=0.8)
    return figure


def _hardest(settings: Json) -> trained.Plan:
    """One run of Figure 5: ZCA in the widest layers, with the smallest batches."""
    corner = {"widths": [max(settings["widths"])], "batch_sizes": [min(settings["batch_sizes"])]}
    return dict([next(iter(_sizes(corner).items()))])


def _diversities(numbers: Json) -> list[Json]:
    [results] = numbers["runs"].values()
    return [run["diversity"] for run in results if "diversity" in run]


def _diversity_claims(numbers: Json) -> list[Claim]:
    claims = []
    for kind, symbol in _DIVERSITIES.items():
        sigma, g = (
            [d[kind][name]["mean"] for d in _diversities(numbers)] or [np.nan]
            for name in _ESTIMATES
        )
        evidence = f"means: G {np.mean(g):.3g}, Σ {np.mean(sigma):.3g}"
        claims.append(Claim(f"G has a larger {symbol} than Σ", trained.exceeds(g, sigma), evidence))
    return claims


def _draw_diversity(numbers: Json) -> Figure:
    figure, row = panels(2)
    for axes, (kind, symbol) in zip(row, _DIVERSITIES.items(), strict=True):
        axes.set(xlabel=symbol, ylabel="Entries", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        for diversity in _diversities(numbers)[:1]:
            edges = np.array(diversity["edges"])
            for (name, label), color in zip(_ESTIMATES.items(), COLORS[1:], strict=False):
                counts = diversity[kind][name]["counts"]
                first, last = np.flatnonzero(counts)[[0, -1]]
                style: Json = {"label": label, "color": color, "fill": True, "alpha": 0.6}
                axes.stairs(counts[first : last + 1], edges[first : last + 2], **style)
            axes.legend(frameon=False)
    figure.suptitle(next(iter(numbers["runs"])))
    return figure


FIGURE3 = trained.recipe(
    "the MLP's training error by method",
    scales.MLP,
    _methods,
    _method_claims,
    _draw_methods,
    trained.final_table,
)
FIGURE5 = trained.recipe(
    "Σ against G, by the MLP's width and batch size",
    scales.ESTIMATION,
    _sizes,
    _size_claims,
    _draw_sizes,
    _size_table,
)
FIGURE6 = trained.recipe(
    "how Σ and G vary during training",
    scales.ESTIMATION,
    _hardest,
    _diversity_claims,
    _draw_diversity,
)
