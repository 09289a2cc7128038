"""The second paper: the formulas for variance shift, against simulation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import bwref
from bwkeras._experiments.recipes.base import Claim, Json, PaperRecipe
from bwkeras._experiments.recipes.style import COLORS, panels

_AGREEMENT = 0.03
"""How far, relatively, a simulation may be from its formula: four standard errors at worst."""

_PANELS = {
    "direct": ("Dropout, norm", "Keep probability"),
    "linear": ("Dropout, linear layer, norm", "Inputs to the linear layer"),
    "uout": ("Uout, norm", "β"),
}


def measure(settings: Json, seed: int) -> Json:
    rng = np.random.default_rng(seed)
    samples, keep, correlation = (settings[key] for key in ("samples", "keep", "correlation"))

    def dropped(x: Any, p: float) -> Any:
        return x * (rng.random(x.shape, np.float32) < p) / p

    def direct(p: float, mean: float) -> tuple[float, float]:
        x = rng.normal(mean, size=samples)
        return bwref.variance_shift(p, mean, 1.0), x.var() / dropped(x, p).var()

    def linear(inputs: int, mean: float) -> tuple[float, float]:
        # Weights of mean 1 and variance 1 make cos²θ about ½ at every width.
        weights = rng.normal(1, size=inputs)
        common = mean + correlation**0.5 * rng.normal(size=samples)
        test, train = np.zeros((2, samples))
        for weight in weights:
            x = common + (1 - correlation) ** 0.5 * rng.normal(size=samples)
            test += weight * x
            train += weight * dropped(x, keep)
        formula = bwref.variance_shift(keep, mean, 1.0, correlation=correlation, weights=weights)
        return formula, test.var() / train.var()

    def uout(beta: float, mean: float) -> tuple[float, float]:
        x = rng.normal(mean, size=samples)
        noisy = x * (1 + rng.uniform(-beta, beta, samples))
        return bwref.uout_shift(beta, mean, 1.0), x.var() / noisy.var()

    def panel(function: Callable[[Any, float], tuple[float, float]], values: list[Any]) -> Json:
        pairs = np.array(
            [[function(value, mean) for value in values] for mean in settings["means"]]
        )
        return {
            "values": values,
            "formula": pairs[..., 0].tolist(),
            "simulated": pairs[..., 1].tolist(),
        }

    return {
        "means": settings["means"],
        "direct": panel(direct, settings["keeps"]),
        "linear": panel(linear, settings["widths"]),
        "uout": panel(uout, settings["betas"]),
    }


def claims(numbers: Json) -> list[Claim]:
    direct, linear, uout = (np.array(numbers[name]["simulated"]) for name in _PANELS)
    keeps, widths, betas = (numbers[name]["values"] for name in _PANELS)
    error = max(
        np.abs(np.divide(numbers[name]["simulated"], numbers[name]["formula"]) - 1).max()
        for name in _PANELS
    )
    # Dropping a tenth, against noise of up to a tenth.
    gentle, mild = direct[:, keeps.index(0.9)], uout[:, betas.index(0.1)]
    return [
        Claim("The formulas match simulation", bool(error < _AGREEMENT), f"within {error:.1%}"),
        Claim(
            "Dropout shifts the variance, and the more the less it keeps",
            bool((np.diff(direct) > 0).all()),
            f"{direct[0, 0]:.2f} at {keeps[0]} and {direct[0, -1]:.2f} at {keeps[-1]}, for mean 0",
        ),
        Claim(
            "A wider linear layer between them shifts it less",
            bool((np.diff(linear) > 0).all()),
            f"{linear[0, 0]:.2f} from {widths[0]} inputs and {linear[0, -1]:.2f} from {widths[-1]}",
        ),
        Claim(
            "Uout shifts it far less than dropout",
            bool((1 - mild < (1 - gentle) / 10).all()),
            f"{mild[0]:.4f} at β = 0.1, against {gentle[0]:.4f} at a rate of 0.1",
        ),
    ]


def draw(numbers: Json) -> Figure:
    figure, row = panels(len(_PANELS), sharey=True)
    for axes, (name, (title, across)) in zip(row, _PANELS.items(), strict=True):
        panel = numbers[name]
        curves = zip(numbers["means"], panel["formula"], panel["simulated"], COLORS, strict=False)
        for mean, formula, simulated, color in curves:
            axes.plot(panel["values"], formula, color=color, label=f"input mean {mean:g}")
            axes.plot(panel["values"], simulated, "o", color=color, fillstyle="none")
        axes.set(title=title, xlabel=across, xscale="log" if name == "linear" else "linear")
    row[0].set(ylabel="Test variance ÷ training variance", ylim=(0, 1.05))
    row[-1].legend(frameon=False, title="Lines: formula. Circles: simulation.", loc="lower left")
    return figure


RECIPE = PaperRecipe(
    "the variance shift of dropout and Uout before a norm, by formula and by simulation",
    {
        "samples": 500_000,
        "means": [0.0, 1.0, 2.0],
        "keeps": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0],
        "keep": 0.5,
        "correlation": 0.1,
        "widths": [4, 16, 64, 256],
        "betas": [0.1, 0.3, 0.5, 0.7, 1.0],
    },
    measure,
    claims,
    draw,
)
