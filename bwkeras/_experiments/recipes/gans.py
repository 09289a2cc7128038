"""Figures 8 and 9, Tables 4 and 5, and a class-conditional GAN: whitening in a generator.

The figures and Table 4 share their runs, of one DCGAN under many settings of its optimizer.
"""

from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bwkeras._experiments.recipes import scales, trained
from bwkeras._experiments.recipes.base import Claim, Json, Table
from bwkeras._experiments.recipes.style import draw_points, panels
from bwkeras._experiments.training.norms import title
from bwkeras._experiments.training.runs import SAMPLES

_COMPARED = ("CD", "ZCA-g", "ItN")
_RECOVERIES = {"S": "scale_shift", "C": "coloring"}
# The best FID on CIFAR-10, and its Inception Score. "g" is a quarter of the widest layer.
_TABLE4 = {
    "BN-S": (27.89, 7.243), "BN-C": (27.61, 7.317), "CD-S": (30.11, 6.986),
    "CD-C": (24.44, 7.612), "ZCA-g-S": (26.8, 7.265), "ZCA-g-C": (25.79, 7.412),
    "ItN-S": (27.44, 7.246), "ItN-C": (24.68, 7.599),
}  # fmt: skip
# FID and Inception Score on CIFAR-10.
_TABLE5 = {
    "DCGAN CD": (22.89, 7.820), "DCGAN ZCA-g": (22.91, 7.672), "DCGAN ItN": (22.5, 7.652),
    "ResNet CD": (18.34, 8.522), "ResNet ZCA-g": (17.86, 8.492), "ResNet ItN": (17.55, 8.375),
}  # fmt: skip


def _dcgan(settings: Json, width: int) -> Json:
    sizes = {
        "width": width,
        "discriminator_width": width,
        "generator_batch_size": settings["batch_size"],
    }
    return {"architecture": "dcgan", "betas": [0.0, 0.9], "n_dis": 1, "iterations": 5, **sizes}


def _score_table(numbers: Json, papers: dict[str, tuple[float, float]]) -> Table:
    rows = [["generator", "FID", "Inception Score", "the paper's two on CIFAR-10"]]
    for label in numbers["runs"]:
        ours = (
            trained.shown(trained.values(numbers, label, field))
            for field in ("fid", "inception_score")
        )
        rows.append(
            [label, *ours, "{:.2f}, {:.2f}".format(*papers[label]) if label in papers else ""]
        )
    return rows if papers else [row[:-1] for row in rows]


def _stability_plan(settings: Json) -> trained.Plan:
    plan = {}
    for norm, letter, rate, (*betas, n_dis) in product(
        ("bn", "cd", "cd-g", "zca", "zca-g", "itn"),
        _RECOVERIES,
        settings["learning_rates"],
        settings["adams"],
    ):
        name = f"{title(norm).replace('-G', '-g')}-{letter}"
        plan[f"{name}, Adam({rate:g}, {betas[0]:g}, {betas[1]:g}), n_dis {n_dis}"] = {
            **_dcgan(settings, settings["width"]),
            "norm": norm.replace("-g", f"-{settings['group_size']}"),
            "recovery": _RECOVERIES[letter],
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
    deviation = {name: each.std(axis=0) for name, each in fids.items()}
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
        *(trained.ordered(claim, what, deviation, pairs, -1) for claim, pairs in steadier.items()),
        trained.ordered("In groups, ZCA beats CD", "median FID", median, in_groups, -1),
        trained.unstable("Full ZCA is numerically unstable", numbers, full_zca),
    ]


def _draw_fids(numbers: Json, series: dict[str, Json]) -> Figure:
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
    deviation = {
        key: np.mean([fids[name].std(axis=0) for name in by_g], axis=0)
        for key, fids in (("Σ", by_sigma), ("G", by_g))
    }
    return [
        trained.covariance_wins("Σ consistently gives a better FID than G", numbers, labels, "fid"),
        trained.ordered(
            "Σ is more stable than G", "FID's mean deviation", deviation, [("Σ", "G")], -1
        ),
    ]


def _best(numbers: Json) -> Json:
    """Each variant under its best settings."""
    return trained.best_of(numbers, _variant, "fid")


def _best_claims(numbers: Json) -> list[Claim]:
    pairs = {
        "CD-C has the best FID": [("CD-C", name) for name in _TABLE4 if name != "CD-C"],
        "Coloring improves every whitening": [(f"{m}-C", f"{m}-S") for m in _COMPARED],
    }
    return [trained.better(claim, _best(numbers), "fid", each) for claim, each in pairs.items()]


def _best_table(numbers: Json) -> Table:
    return _score_table(_best(numbers), _TABLE4)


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


def _larger_plan(settings: Json) -> trained.Plan:
    dcgan = {**_dcgan(settings, settings["dcgan_width"]), "epochs": settings["dcgan_epochs"]}
    resnet = {**dcgan, "architecture": "resnet", "iterations": 7}
    resnet |= {
        name: settings[f"resnet_{name}"]
        for name in ("width", "epochs", "n_dis", "generator_batch_size")
    }
    resnet["discriminator_width"] = resnet["width"] // 2
    norms = ("cd", f"zca-{settings['group_size']}", "itn")
    runs = [
        {**run, "norm": norm, "recovery": "coloring"}
        for run, norm in product((dcgan, resnet), norms)
    ]
    return dict(zip(_TABLE5, runs, strict=True))


def _larger_claims(numbers: Json) -> list[Claim]:
    def best(statement: str, field: str, winner: str) -> Claim:
        pairs = [
            (f"{network} {winner}", f"{network} {method}")
            for network, method in product(("DCGAN", "ResNet"), _COMPARED)
            if method != winner
        ]
        return trained.better(statement, numbers, field, pairs)

    return [
        best("ItN has the best FID", "fid", "ItN"),
        best("CD has the best Inception Score", "inception_score", "CD"),
    ]


def _conditional_plan(settings: Json) -> trained.Plan:
    run = {**_dcgan(settings, settings["width"]), "norm": "cd"}
    return {
        "Coloring": {**run, "recovery": "coloring"},
        "Conditional coloring": {**run, "recovery": "conditional"},
    }


def _conditional_claims(numbers: Json) -> list[Claim]:
    statement = "Labels and conditional coloring raise the Inception Score (Siarohin et al.)"
    pairs = [("Conditional coloring", "Coloring")]
    return [trained.better(statement, numbers, "inception_score", pairs)]


def _draw_samples(numbers: Json) -> Figure:
    """Each run's grid of samples, from its first seed."""
    columns = min(3, len(numbers["runs"]))
    rows = len(numbers["runs"]) // columns
    figure = Figure(figsize=(10, 0.4 + 10.4 * rows / columns), dpi=100, layout="constrained")
    grid = figure.subplots(rows, columns).flat
    for axes, (label, (run, *_)) in zip(grid, numbers["runs"].items(), strict=True):
        axes.set_axis_off()
        if run["diverged_in_epoch"]:
            axes.set_title(f"{label}: diverged")
            continue
        axes.set_title(f"{label}: FID {run['fid']:.1f}")
        with Image.open(Path(run["folder"], SAMPLES)) as image:
            axes.imshow(image.convert("RGB"), interpolation="nearest")
    figure.suptitle(numbers["note"])
    return figure


FIGURE8 = trained.recipe(
    "the spread of a GAN's FID over its optimizer's settings",
    scales.STABILITY,
    _stability_plan,
    _stability_claims,
    lambda numbers: _draw_fids(numbers, {"Σ": _fids(numbers)}),
)
FIGURE9 = trained.recipe(
    "Σ against G in the same GANs",
    scales.STABILITY,
    _stability_plan,
    _estimate_claims,
    lambda numbers: _draw_fids(numbers, {"Σ": _fids(numbers), "G": _fids(numbers, "fid_by_g")}),
)
TABLE4 = trained.recipe(
    "the best scores of the same GANs",
    scales.STABILITY,
    _stability_plan,
    _best_claims,
    _draw_best,
    _best_table,
)
TABLE5 = trained.recipe(
    "a wider DCGAN and a ResNet GAN, with samples",
    scales.LARGER_GANS,
    _larger_plan,
    _larger_claims,
    _draw_samples,
    lambda numbers: _score_table(numbers, _TABLE5),
)
CONDITIONAL = trained.recipe(
    "a GAN with conditional coloring, with samples by class",
    scales.CONDITIONAL,
    _conditional_plan,
    _conditional_claims,
    _draw_samples,
    lambda numbers: _score_table(numbers, {}),
)
