"""Figures 3, 5 and 6: the MLP, by method and by what is estimated for inference."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bwkeras._diversity import ESTIMATES, KINDS, draw
from bwkeras._experiments.recipes import scales, trained
from bwkeras._experiments.recipes.base import Claim, Json, Table
from bwkeras._experiments.recipes.style import (
    LEGEND_BESIDE,
    draw_curves,
    draw_points,
    panels,
)
from bwkeras._experiments.recipes.verdicts import exceeds, mostly
from bwkeras._experiments.training.norms import title

_FULL = ["BN", "PCA", "ZCA", "CD"]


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
    return [trained.better(claim, numbers, trained.CURVE, each) for claim, each in pairs.items()]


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


def _grid(
    numbers: Json, norm: str, measure: Callable[[Json, str], Any] = trained.gains
) -> dict[tuple[int, int], Any]:
    """For each width and batch size, by how much Σ tests better than G, or another `measure`."""
    return {
        (used["width"], used["batch_size"]): measure(numbers, label)
        for label, results in numbers["runs"].items()
        if (used := results[0]["settings"])["norm"] == norm
    }


def _hardest_corner(widths: Sequence[int], sizes: Sequence[int]) -> tuple[int, int]:
    """The widest layers, with the smallest batch whose covariance is not singular, if any is."""
    return max(widths), min((size for size in sizes if size > max(widths)), default=max(sizes))


def _size_claims(numbers: Json) -> list[Claim]:
    zca, cd = (_grid(numbers, norm) for norm in ("zca", "cd"))
    errors = {norm: _grid(numbers, norm, trained.error_of_gains) for norm in ("zca", "cd")}
    widths, sizes = zip(*zca, strict=True)
    hard, easy = _hardest_corner(widths, sizes), (min(widths), max(sizes))
    means = [np.mean(list(grid.values()), axis=0).tolist() for grid in (zca, cd)]
    error_of_means = math.hypot(*(np.mean(list(grid.values())) for grid in errors.values()))
    statement = "Estimating Σ tests better than estimating G"
    learned = [label for label in numbers["runs"] if not trained.are_poor(numbers, [label])]
    return [
        trained.covariance_wins(statement, numbers, learned, judge=mostly),
        Claim(
            "ZCA gains more from Σ in wide layers with small batches",
            exceeds(zca[hard], zca[easy], math.hypot(errors["zca"][hard], errors["zca"][easy])),
            f"{trained.shown(zca[hard])} points, against {trained.shown(zca[easy])} at the other "
            "extreme",
        ),
        Claim(
            "CD gains less from Σ than ZCA does",
            exceeds(means[0], means[1], error_of_means),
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
        axes.set_yscale("symlog", linthresh=1)  # The gains run from tenths of a point to tens.
        axes.yaxis.set_major_formatter("{x:g}")
    return figure


def _hardest(settings: Json) -> trained.Plan:
    """One run of Figure 5, with ZCA."""
    width, size = _hardest_corner(settings["widths"], settings["batch_sizes"])
    return dict([next(iter(_sizes({"widths": [width], "batch_sizes": [size]}).items()))])


def _diversities(numbers: Json) -> list[Json]:
    [results] = numbers["runs"].values()
    return [run["diversity"] for run in results if "diversity" in run]


def _diversity_claims(numbers: Json) -> list[Claim]:
    claims = []
    for kind, symbol in KINDS.items():
        sigma, g = (
            [d[kind][name]["mean"] for d in _diversities(numbers)] or [np.nan] for name in ESTIMATES
        )
        evidence = f"means: G {np.mean(g):.3g}, Σ {np.mean(sigma):.3g}"
        claims.append(Claim(f"G has a larger {symbol} than Σ", exceeds(g, sigma), evidence))
    return claims


def _draw_diversity(numbers: Json) -> Figure:
    """From the first seed that finished."""
    found = _diversities(numbers)
    return draw(found[0], next(iter(numbers["runs"]))) if found else panels(2)[0]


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
