"""Figures 8 and 9 and Table 4: one DCGAN under many settings of its optimizer."""

from itertools import product

import numpy as np
from matplotlib.figure import Figure

from bwkeras._experiments.recipes import scales, trained
from bwkeras._experiments.recipes.base import Claim, Json, Table
from bwkeras._experiments.recipes.style import draw_points, panels
from bwkeras._experiments.training.norms import title

_RECOVERIES = {"S": "scale_shift", "C": "coloring"}
# The best FID on CIFAR-10, and its Inception Score. "g" is a quarter of the widest layer.
_TABLE4 = {
    "BN-S": (27.89, 7.243), "BN-C": (27.61, 7.317), "CD-S": (30.11, 6.986),
    "CD-C": (24.44, 7.612), "ZCA-g-S": (26.8, 7.265), "ZCA-g-C": (25.79, 7.412),
    "ItN-S": (27.44, 7.246), "ItN-C": (24.68, 7.599),
}  # fmt: skip


def _plan(settings: Json) -> trained.Plan:
    plan = {}
    for norm, letter, rate, (*betas, n_dis) in product(
        ("bn", "cd", "cd-g", "zca", "zca-g", "itn"),
        _RECOVERIES,
        settings["learning_rates"],
        settings["adams"],
    ):
        name = f"{title(norm).replace('-G', '-g')}-{letter}"
        plan[f"{name}, Adam({rate:g}, {betas[0]:g}, {betas[1]:g}), n_dis {n_dis}"] = {
            "architecture": "dcgan",
            "discriminator_width": settings["width"],
            "generator_batch_size": settings["batch_size"],
            "norm": norm.replace("-g", f"-{settings['group_size']}"),
            "recovery": _RECOVERIES[letter],
            "iterations": 5,
            "learning_rate": rate,
            "betas": betas,
            "n_dis": n_dis,
        }
    return plan


def _variant(label: str) -> str:
    """A run's norm and recovery, such as `CD-C`."""
    return label.partition(",")[0]


def _fids(numbers: Json, field: str = "fid") -> Json:
    """For each variant that has `field`, an array of shape (settings, seeds)."""
    return {
        name: np.array([trained.values(numbers, label, field) for label in labels])
        for name, labels in trained.grouped(numbers, _variant).items()
        if field == "fid" or not name.startswith("BN")
    }


def _stability_claims(numbers: Json) -> list[Claim]:
    fids, labels = _fids(numbers), trained.grouped(numbers, _variant)
    spread = {name: each.std(axis=0) for name, each in fids.items()}
    median = {name: np.median(each, axis=0) for name, each in fids.items()}
    whitened = [name for name in fids if not name.startswith(("BN", "ZCA-S", "ZCA-C"))]
    methods = [name[:-2] for name in whitened if name.endswith("-C")]
    steadier = {
        "CD-C is the least stable whitening": [(x, "CD-C") for x in whitened if x != "CD-C"],
        "Coloring is less stable than scale and shift": [(f"{m}-S", f"{m}-C") for m in methods],
    }
    in_groups = [(f"ZCA-g-{letter}", f"CD-g-{letter}") for letter in _RECOVERIES]
    full_zca = labels["ZCA-S"] + labels["ZCA-C"]
    what = "FID's deviation over the settings"
    return [
        *(trained.ordered(claim, what, spread, pairs, -1) for claim, pairs in steadier.items()),
        trained.ordered("In groups, ZCA beats CD", "median FID", median, in_groups, -1),
        trained.unstable("Full ZCA is numerically unstable", numbers, full_zca),
    ]


def _draw(numbers: Json, series: dict[str, Json]) -> Figure:
    figure, (axes,) = panels(1)
    names = list(series[next(reversed(series))])
    columns = {key: [each[name].ravel().tolist() for name in names] for key, each in series.items()}
    draw_points(axes, names, columns, ylabel="FID", yscale="log", title=numbers["note"])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    return figure


def _estimate_claims(numbers: Json) -> list[Claim]:
    by_g, by_sigma = _fids(numbers, "fid_by_g"), _fids(numbers)
    labels = [label for label in numbers["runs"] if _variant(label) in by_g]
    spread = {
        key: np.mean([fids[name].std(axis=0) for name in by_g], axis=0)
        for key, fids in (("Σ", by_sigma), ("G", by_g))
    }
    return [
        trained.covariance_wins("Σ consistently gives a better FID than G", numbers, labels, "fid"),
        trained.ordered(
            "Σ is more stable than G", "FID's mean deviation", spread, [("Σ", "G")], -1
        ),
    ]


def _best(numbers: Json) -> Json:
    """Each variant under its best settings."""
    return trained.best_of(numbers, _variant, "fid")


def _best_claims(numbers: Json) -> list[Claim]:
    pairs = {
        "CD-C has the best FID": [("CD-C", name) for name in _TABLE4 if name != "CD-C"],
        "Coloring improves every whitening": [(f"{m}-C", f"{m}-S") for m in ("CD", "ZCA-g", "ItN")],
    }
    return [trained.better(claim, _best(numbers), "fid", each) for claim, each in pairs.items()]


def _best_table(numbers: Json) -> Table:
    return trained.score_table(_best(numbers), _TABLE4)


def _draw_best(numbers: Json) -> Figure:
    best, (figure, row) = _best(numbers), panels(2)
    methods = [name[:-2] for name in best["runs"] if name.endswith("-C")]
    names = {"fid": "Best FID", "inception_score": "Its Inception Score"}
    for axes, (field, name) in zip(row, names.items(), strict=True):
        series = {
            recovery.replace("_", " and "): [
                trained.values(best, f"{m}-{letter}", field) for m in methods
            ]
            for letter, recovery in _RECOVERIES.items()
        }
        draw_points(axes, methods, series, ylabel=name)
    figure.suptitle(numbers["note"])
    return figure


FIGURE8 = trained.recipe(
    "the spread of a GAN's FID over its optimizer's settings",
    scales.STABILITY,
    _plan,
    _stability_claims,
    lambda numbers: _draw(numbers, {"Σ": _fids(numbers)}),
)
FIGURE9 = trained.recipe(
    "Σ against G in the same GANs",
    scales.STABILITY,
    _plan,
    _estimate_claims,
    lambda numbers: _draw(numbers, {"Σ": _fids(numbers), "G": _fids(numbers, "fid_by_g")}),
)
TABLE4 = trained.recipe(
    "the best scores of the same GANs",
    scales.STABILITY,
    _plan,
    _best_claims,
    _draw_best,
    _best_table,
)
