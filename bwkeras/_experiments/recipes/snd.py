"""Figures 1, 2 and 4: the stochastic normalization disturbance (SND) of each method.

The paper does not give its Gaussian's covariance, so the data is standard normal.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from tqdm import tqdm

import bwref
from bwkeras._experiments.recipes.base import Claim, Json, PaperRecipe
from bwkeras._experiments.recipes.style import COLORS, LEGEND_BESIDE, MARKERS, panels
from bwkeras._experiments.recipes.verdicts import Verdict, beyond, every, mostly, tally

_METHODS = {"BN": "bn", "PCA": "pca", "ZCA": "zca", "CD": "cholesky", "ItN5": "itn"}
_WHITENING = ("PCA", "ZCA", "CD")
_WITHOUT_ITN = ("BN", *_WHITENING)
_SWEEP_SETTINGS = {"examples": 60_000, "num_batches": 200, "num_samples": 20}

_FLAT = 1.25
"""Values whose largest is within this factor of their smallest count as nearly the same."""


def _gaussian(examples: int, dimension: int, seed: int) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal((examples, dimension), np.float32)


def _sweep(settings: Json, varied: str, labels: Sequence[str], seed: int) -> Json:
    """The SND as the setting `varied`, such as `dimension`, takes each value of `dimensions`.

    The methods share their probes and batches.
    """
    name, values = varied.replace("_", " "), settings[f"{varied}s"]
    fields = ("snd", "standard_error", "scale")
    sweep: Json = {"by": name, "values": values}
    sweep |= {field: {label: [] for label in labels} for field in fields}
    for value in tqdm(values, desc=f"SND by {name}", disable=None):
        point = {"group_size": None, **settings, varied: value}
        data = _gaussian(point["examples"], point["dimension"], seed)
        sizes = {x: point[x] for x in ("batch_size", "group_size", "num_batches", "num_samples")}
        for label in labels:
            details = bwref.snd_details(data, _METHODS[label], rng=seed, **sizes)
            for field in fields:
                sweep[field][label].append(getattr(details, field))
    return sweep


def _exceeds(sweep: Json, first: tuple[str, int], second: tuple[str, int]) -> Verdict:
    """Whether the SND is higher at the first point, each being a label and a place in the sweep."""
    (high, low), errors = (
        [sweep[field][label][place] for label, place in (first, second)]
        for field in ("snd", "standard_error")
    )
    return beyond(high - low, math.hypot(*errors))


def _below(statement: str, sweep: Json, lower: Sequence[str], higher: Sequence[str]) -> Claim:
    """Whether every one of `lower` is below every one of `higher`, along the sweep."""
    verdicts = [
        every(_exceeds(sweep, (high, place), (low, place)) for low, high in product(lower, higher))
        for place in range(len(sweep["values"]))
    ]
    return Claim(statement, mostly(verdicts), f"by {sweep['by']}, {tally(verdicts)}")


def _monotonic(statement: str, sweep: Json, labels: Sequence[str], sign: int) -> Claim:
    """Whether each of `labels` rises (`sign` 1) or falls (−1) from step to step."""
    steps = [pair[::sign] for pair in pairwise(range(len(sweep["values"])))]
    holds = every(
        mostly(_exceeds(sweep, (label, high), (label, low)) for low, high in steps)
        for label in labels
    )
    curves = {label: sweep["snd"][label] for label in labels}
    ends = ", ".join(f"{label} {c[0]:.3g} to {c[-1]:.3g}" for label, c in curves.items())
    return Claim(statement, holds, ends)


def _flat(statement: str, sweep: Json, label: str) -> Claim:
    low, high = min(sweep["snd"][label]), max(sweep["snd"][label])
    return Claim(statement, high <= _FLAT * low, f"between {low:.3g} and {high:.3g}")


def _draw_sweep(axes: Axes, sweep: Json, title: str) -> None:
    for (label, curve), color, marker in zip(sweep["snd"].items(), COLORS, MARKERS, strict=False):
        errors = sweep["standard_error"][label]
        axes.errorbar(sweep["values"], curve, errors, color=color, marker=marker, label=label)
    axes.set(title=title, xlabel=sweep["by"].capitalize(), ylabel="SND", xscale="log", yscale="log")
    axes.set_xticks(sweep["values"], map(str, sweep["values"]))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(**LEGEND_BESIDE)


def _measure_figure1(settings: Json, seed: int) -> Json:
    """Where one sample lands, from batch to batch."""
    data = _gaussian(settings["examples"], settings["dimension"], seed)
    shown = [axis - 1 for axis in settings["shown_dimensions"]]
    sizes = {key: settings[key] for key in ("batch_size", "num_batches")}
    details = {
        label: bwref.snd_details(data, _METHODS[label], num_samples=1, rng=seed, **sizes)
        for label in _WITHOUT_ITN
    }
    return {
        "dimensions": settings["shown_dimensions"],
        "data": data[:, shown].tolist(),
        "probe": data[details["BN"].probes[0, 0], shown].tolist(),
        "outputs": {label: each.outputs[:, 0, shown].tolist() for label, each in details.items()},
        "snd": {label: each.snd for label, each in details.items()},
        "standard_error": {label: _error_of_one(x.outputs[:, 0]) for label, x in details.items()},
    }


def _error_of_one(outputs: NDArray[np.float32]) -> float:
    """The standard error that the choice of batches gives one sample's SND."""
    distances = np.linalg.norm(outputs - outputs.mean(axis=0), axis=1)
    return float(distances.std(ddof=1)) / math.sqrt(len(distances))


def _figure1_claims(numbers: Json) -> list[Claim]:
    snd, errors = numbers["snd"], numbers["standard_error"]
    pairs = {
        "PCA's outputs scatter the most": list(product(["PCA"], ("BN", "ZCA", "CD"))),
        "BN's scatter the least": list(product(_WHITENING, ["BN"])),
        "ZCA's scatter less than CD's": [("CD", "ZCA")],
    }
    return [
        Claim(
            statement,
            every(beyond(snd[a] - snd[b], math.hypot(errors[a], errors[b])) for a, b in each),
            ", ".join(f"{x} {snd[x]:.2f}" for x in snd if any(x in pair for pair in each)),
        )
        for statement, each in pairs.items()
    ]


def _draw_figure1(numbers: Json) -> Figure:
    figure, row = panels(len(_WITHOUT_ITN), sharex=True, sharey=True)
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


def _measure_figure2(settings: Json, seed: int) -> Json:
    """The SND of full whitening, by dimension and by batch size."""
    return {
        "dimension": settings["dimension"],
        "batch_size": settings["batch_size"],
        "by_dimension": _sweep(settings, "dimension", _WITHOUT_ITN, seed),
        "by_batch_size": _sweep(settings, "batch_size", _WITHOUT_ITN, seed),
    }


def _figure2_claims(numbers: Json) -> list[Claim]:
    wider, larger = numbers["by_dimension"], numbers["by_batch_size"]
    return [
        _below("PCA has the largest SND in every dimension", wider, ("BN", "ZCA", "CD"), ["PCA"]),
        _below("BN has the smallest", wider, ["BN"], _WHITENING),
        _below("ZCA's is below CD's", wider, ["ZCA"], ["CD"]),
        _monotonic("Every whitening's SND grows with the dimension", wider, _WHITENING, 1),
        _monotonic("Larger batches lower ZCA's and CD's", larger, ("ZCA", "CD"), -1),
        _flat("PCA's is nearly the same at every batch size", larger, "PCA"),
    ]


def _draw_figure2(numbers: Json) -> Figure:
    figure, (left, right) = panels(2)
    _draw_sweep(left, numbers["by_dimension"], f"Batch size {numbers['batch_size']}")
    _draw_sweep(right, numbers["by_batch_size"], f"Dimension {numbers['dimension']}")
    return figure


def _measure_figure4(settings: Json, seed: int) -> Json:
    """The group size trades noise against conditioning."""
    dimension, batch_size, sizes = (settings[k] for k in ("dimension", "batch_size", "group_sizes"))
    data = _gaussian(settings["examples"], dimension, seed)
    # Standard normal data is white already, so the spectra are of one batch, randomly mixed.
    batch = data[:batch_size].astype(np.float64) @ _gaussian(dimension, dimension, seed + 1)
    outputs = {
        f"G{size}": bwref.whiten(batch, "zca", group_size=size, epsilon=1e-5) for size in sizes
    }
    outputs = {"BN": bwref.whiten(batch, "bn", epsilon=1e-5), **outputs}
    return {
        "by_group_size": _sweep(settings, "group_size", list(_METHODS), seed),
        "spectra": {label: bwref.spectrum(y).tolist() for label, y in outputs.items()},
    }


def _figure4_claims(numbers: Json) -> list[Claim]:
    sweep = numbers["by_group_size"]
    # The last size is one full group. The size before it is the paper's example of a large group.
    size = sweep["values"][-2]
    itn, bn, itn_scale, bn_scale = (
        sweep[f][m][-2] for f in ("snd", "scale") for m in ("ItN5", "BN")
    )
    conditions = [s[0] / s[-1] for label, s in numbers["spectra"].items() if label != "BN"]
    return [
        _monotonic("Smaller groups lower ZCA's and CD's SND", sweep, ("ZCA", "CD"), 1),
        Claim(
            "Smaller groups leave the output worse conditioned",
            bool((np.diff(conditions) < 0).all()),
            "condition numbers " + ", ".join(f"{condition:.2g}" for condition in conditions),
        ),
        _below("PCA's SND is the largest at every group size", sweep, ("BN", "ZCA", "CD"), ["PCA"]),
        _flat("PCA's is nearly the same at every group size", sweep, "PCA"),
        Claim(
            f"ItN5's is below BN's in groups of {size}",
            _exceeds(sweep, ("BN", -2), ("ItN5", -2)),
            f"{itn:.2f} against {bn:.2f}, from outputs of length {itn_scale:.1f} "
            f"and {bn_scale:.1f}",
        ),
    ]


def _draw_figure4(numbers: Json) -> Figure:
    figure, (left, right) = panels(2)
    _draw_sweep(left, numbers["by_group_size"], "Noise")
    spectra = numbers["spectra"]
    shades = colormaps["viridis"](np.linspace(0, 0.9, len(spectra)))
    for (label, values), shade in zip(spectra.items(), shades, strict=True):
        style = {"color": "black", "linestyle": "--"} if label == "BN" else {"color": shade}
        right.semilogy(range(1, len(values) + 1), values, label=label, **style)
    right.set(title="Spectrum after ZCA, by group size", xlabel="Index", ylabel="Eigenvalue")
    right.legend(**LEGEND_BESIDE)
    return figure


FIGURE1 = PaperRecipe(
    "one sample's outputs in 100 batches, under BN, PCA, ZCA and CD",
    {
        "examples": 1000,
        "dimension": 16,
        "shown_dimensions": [6, 16],
        "batch_size": 64,
        "num_batches": 100,
    },
    _measure_figure1,
    _figure1_claims,
    _draw_figure1,
)
FIGURE2 = PaperRecipe(
    "the SND by dimension and by batch size",
    {
        **_SWEEP_SETTINGS,
        "dimensions": [2**n for n in range(1, 10)],
        "batch_size": 1024,
        "batch_sizes": [2**n for n in range(7, 13)],
        "dimension": 128,
    },
    _measure_figure2,
    _figure2_claims,
    _draw_figure2,
)
FIGURE4 = PaperRecipe(
    "the SND and the output's spectrum by group size",
    {
        **_SWEEP_SETTINGS,
        "dimension": 512,
        "batch_size": 1024,
        "group_sizes": [2**n for n in range(1, 10)],
    },
    _measure_figure4,
    _figure4_claims,
    _draw_figure4,
)
