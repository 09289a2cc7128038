"""Figure 1: where one sample lands, from batch to batch."""

import numpy as np
from matplotlib.figure import Figure

import bwref
from bwkeras._experiments.recipes import sweeps
from bwkeras._experiments.recipes.base import Claim, Json, PaperRecipe
from bwkeras._experiments.recipes.style import COLORS, panels

_LABELS = ("BN", "PCA", "ZCA", "CD")


def measure(settings: Json, seed: int) -> Json:
    data = sweeps.gaussian(settings["examples"], settings["dimension"], seed)
    shown = [axis - 1 for axis in settings["shown_dimensions"]]
    sizes = {key: settings[key] for key in ("batch_size", "num_batches")}
    details = {
        label: bwref.snd_details(data, sweeps.METHODS[label], num_samples=1, rng=seed, **sizes)
        for label in _LABELS
    }
    return {
        "dimensions": settings["shown_dimensions"],
        "data": data[:, shown].tolist(),
        "probe": data[details["BN"].probes[0, 0], shown].tolist(),
        "outputs": {label: each.outputs[:, 0, shown].tolist() for label, each in details.items()},
        "snd": {label: each.snd for label, each in details.items()},
    }


def claims(numbers: Json) -> list[Claim]:
    snd = numbers["snd"]
    order = sorted(snd, key=snd.get)
    listed = {label: f"{label} {value:.2f}" for label, value in snd.items()}
    return [
        Claim("PCA's outputs scatter the most", order[-1] == "PCA", f"SND of {listed['PCA']}"),
        Claim("BN's scatter the least", order[0] == "BN", f"SND of {listed['BN']}"),
        Claim(
            "ZCA's scatter less than CD's",
            snd["ZCA"] < snd["CD"],
            f"{listed['ZCA']}, {listed['CD']}",
        ),
    ]


def draw(numbers: Json) -> Figure:
    figure, row = panels(len(_LABELS), sharex=True, sharey=True)
    across, up = (f"Dimension {axis}" for axis in numbers["dimensions"])
    for axes, (label, outputs) in zip(row, numbers["outputs"].items(), strict=True):
        axes.plot(*np.transpose(numbers["data"]), "o", ms=2, color="silver", label="data")
        axes.plot(*np.transpose(outputs), "o", ms=3, color=COLORS[1], label="the sample's outputs")
        axes.plot(*numbers["probe"], "D", ms=5.5, color=COLORS[4], label="the sample")
        axes.set(title=f"{label}: SND {numbers['snd'][label]:.2f}", xlabel=across)
    row[0].set_ylabel(up)
    handles, _ = row[0].get_legend_handles_labels()
    figure.legend(handles=handles, frameon=False, ncols=3, loc="outside lower center")
    return figure


RECIPE = PaperRecipe(
    "one sample's outputs in 100 batches, under BN, PCA, ZCA and CD",
    {
        "examples": 1000,
        "dimension": 16,
        "shown_dimensions": [6, 16],
        "batch_size": 64,
        "num_batches": 100,
    },
    measure,
    claims,
    draw,
)
