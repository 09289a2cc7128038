"""Table 5, and a class-conditional GAN: larger generators with coloring, and their samples."""

from itertools import product
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from bwkeras._experiments.recipes import scales, trained
from bwkeras._experiments.recipes.base import Claim, Json
from bwkeras._experiments.training.runs import SAMPLES

_METHODS = ("CD", "ZCA-g", "ItN")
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


def _plan(settings: Json) -> trained.Plan:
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


def _claims(numbers: Json) -> list[Claim]:
    def best(statement: str, field: str, winner: str) -> Claim:
        pairs = [
            (f"{network} {winner}", f"{network} {method}")
            for network, method in product(("DCGAN", "ResNet"), _METHODS)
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


TABLE5 = trained.recipe(
    "a wider DCGAN and a ResNet GAN, with samples",
    scales.LARGER_GANS,
    _plan,
    _claims,
    _draw_samples,
    lambda numbers: trained.score_table(numbers, _TABLE5),
)
CONDITIONAL = trained.recipe(
    "a GAN with conditional coloring, with samples by class",
    scales.CONDITIONAL,
    _conditional_plan,
    _conditional_claims,
    _draw_samples,
    lambda numbers: trained.score_table(numbers, {}),
)
