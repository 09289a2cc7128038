"""The SND of several methods along one setting: measuring, comparing and drawing it.

The paper does not give its Gaussian's covariance, so the data is standard normal.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray
from tqdm import tqdm

import bwref
from bwkeras._experiments.recipes.base import Claim, Json
from bwkeras._experiments.recipes.style import COLORS, LEGEND_BESIDE, MARKERS

METHODS = {"BN": "bn", "PCA": "pca", "ZCA": "zca", "CD": "cholesky", "ItN5": "itn"}
SND_SETTINGS = {"examples": 60_000, "num_batches": 200, "num_samples": 20}

FLAT = 1.25
"""Values whose largest is within this factor of their smallest count as nearly the same."""


def gaussian(examples: int, dimension: int, seed: int) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal((examples, dimension), np.float32)


def measure(settings: Json, varied: str, labels: Sequence[str], seed: int) -> Json:
    """The SND as the setting `varied`, such as `dimension`, takes each value of `dimensions`.

    The methods share their probes and batches.
    """
    name, values = varied.replace("_", " "), settings[f"{varied}s"]
    fields = ("snd", "standard_error", "scale")
    sweep: Json = {"by": name, "values": values}
    sweep |= {field: {label: [] for label in labels} for field in fields}
    for value in tqdm(values, desc=f"SND by {name}", disable=None):
        point = {"group_size": None, **settings, varied: value}
        data = gaussian(point["examples"], point["dimension"], seed)
        sizes = {x: point[x] for x in ("batch_size", "group_size", "num_batches", "num_samples")}
        for label in labels:
            details = bwref.snd_details(data, METHODS[label], rng=seed, **sizes)
            for field in fields:
                sweep[field][label].append(getattr(details, field))
    return sweep


def below(statement: str, sweep: Json, lower: Sequence[str], higher: Sequence[str]) -> Claim:
    """Whether every one of `lower` is below every one of `higher`, all along the sweep."""
    low, high = ([sweep["snd"][label] for label in labels] for labels in (lower, higher))
    ratios = np.min(high, axis=0) / np.max(low, axis=0)
    closest = f"{sweep['by']} {sweep['values'][ratios.argmin()]}"
    return Claim(statement, bool(ratios.min() > 1), f"least ratio {ratios.min():.2f}, at {closest}")


def monotonic(statement: str, sweep: Json, labels: Sequence[str], sign: int) -> Claim:
    """Whether each of `labels` rises (`sign` 1) or falls (−1) at every step."""
    curves = {label: sweep["snd"][label] for label in labels}
    holds = all((sign * np.diff(curve) > 0).all() for curve in curves.values())
    ends = ", ".join(f"{label} {c[0]:.3g} to {c[-1]:.3g}" for label, c in curves.items())
    return Claim(statement, holds, ends)


def flat(statement: str, sweep: Json, label: str) -> Claim:
    low, high = min(sweep["snd"][label]), max(sweep["snd"][label])
    return Claim(statement, high <= FLAT * low, f"between {low:.3g} and {high:.3g}")


def draw(axes: Axes, sweep: Json, title: str) -> None:
    for (label, curve), color, marker in zip(sweep["snd"].items(), COLORS, MARKERS, strict=False):
        errors = sweep["standard_error"][label]
        axes.errorbar(sweep["values"], curve, errors, color=color, marker=marker, label=label)
    axes.set(title=title, xlabel=sweep["by"].capitalize(), ylabel="SND", xscale="log", yscale="log")
    axes.set_xticks(sweep["values"], map(str, sweep["values"]))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(**LEGEND_BESIDE)
