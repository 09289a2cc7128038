"""Figure 4: the group size trades noise against conditioning."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

import bwref
from bwkeras._experiments.recipes import sweeps
from bwkeras._experiments.recipes.base import Claim, Json, PaperRecipe
from bwkeras._experiments.recipes.style import LEGEND_BESIDE, panels


def measure(settings: Json, seed: int) -> Json:
    dimension, batch_size, sizes = (settings[k] for k in ("dimension", "batch_size", "group_sizes"))
    data = sweeps.gaussian(settings["examples"], dimension, seed)
    # Standard normal data is white already, so the spectra are of one batch, randomly mixed.
    batch = data[:batch_size].astype(np.float64) @ sweeps.gaussian(dimension, dimension, seed + 1)
    outputs = {
        f"G{size}": bwref.whiten(batch, "zca", group_size=size, epsilon=1e-5) for size in sizes
    }
    outputs = {"BN": bwref.whiten(batch, "bn", epsilon=1e-5), **outputs}
    return {
        "by_group_size": sweeps.measure(settings, "group_size", list(sweeps.METHODS), seed),
        "spectra": {label: bwref.spectrum(y).tolist() for label, y in outputs.items()},
    }


def claims(numbers: Json) -> list[Claim]:
    sweep = numbers["by_group_size"]
    # The last is the full group, and the one before it the paper's example of a large group.
    size = sweep["values"][-2]
    itn, bn, itn_scale, bn_scale = (
        sweep[f][m][-2] for f in ("snd", "scale") for m in ("ItN5", "BN")
    )
    conditions = [s[0] / s[-1] for label, s in numbers["spectra"].items() if label != "BN"]
    return [
        sweeps.monotonic("Smaller groups lower ZCA's and CD's SND", sweep, ("ZCA", "CD"), 1),
        Claim(
            "Smaller groups leave the output worse conditioned",
            bool((np.diff(conditions) < 0).all()),
            "condition numbers " + ", ".join(f"{condition:.2g}" for condition in conditions),
        ),
        sweeps.below(
            "PCA's SND is the largest at every group size", sweep, ("BN", "ZCA", "CD"), ["PCA"]
        ),
        sweeps.flat("PCA's is nearly the same at every group size", sweep, "PCA"),
        Claim(
            f"ItN5's is below BN's in groups of {size}",
            itn < bn,
            f"{itn:.2f} against {bn:.2f}, from outputs of length {itn_scale:.1f} "
            f"and {bn_scale:.1f}",
        ),
    ]


def draw(numbers: Json) -> Figure:
    figure, (left, right) = panels(2)
    sweeps.draw(left, numbers["by_group_size"], "Noise")
    spectra = numbers["spectra"]
    shades = colormaps["viridis"](np.linspace(0, 0.9, len(spectra)))
    for (label, values), shade in zip(spectra.items(), shades, strict=True):
        style = {"color": "black", "linestyle": "--"} if label == "BN" else {"color": shade}
        right.semilogy(range(1, len(values) + 1), values, label=label, **style)
    right.set(title="Spectrum after ZCA, by group size", xlabel="Index", ylabel="Eigenvalue")
    right.legend(**LEGEND_BESIDE)
    return figure


RECIPE = PaperRecipe(
    "the SND and the output's spectrum by group size",
    {
        **sweeps.SND_SETTINGS,
        "dimension": 512,
        "batch_size": 1024,
        "group_sizes": [2**n for n in range(1, 10)],
    },
    measure,
    claims,
    draw,
)
