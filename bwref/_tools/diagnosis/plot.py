"""A diagnosis as a figure: a row for each layer, and the paper's pictures for one."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bwref._batch.settings import DEFAULT_METHOD
from bwref._tools.diagnosis.advice import judged
from bwref._tools.diagnosis.findings import SHIFT_LIMIT, LayerReport
from bwref._tools.diagnosis.pictures import Scatter

_LONGEST_LABEL = 36
_NAMES = {"bn": "BN", DEFAULT_METHOD: "ItN", "zca": "ZCA", "cholesky": "CD", "pca": "PCA"}
# Okabe and Ito's, which colour-blind readers can tell apart
_COLORS = ("#000000", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
_LIMIT: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}
_LEGEND: dict[str, Any] = {"frameon": False, "fontsize": "small"}


def draw(layers: Sequence[LayerReport], max_noise: float, pictured: LayerReport | None) -> Figure:
    heights = [2.2 + 0.3 * len(layers)] * bool(layers) + [6.2] * bool(pictured)
    figure = Figure(figsize=(11, sum(heights)), dpi=110, layout="constrained")
    parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    if layers:
        _overview(parts[0], layers, max_noise)
    if pictured:
        _pictures(parts[-1], pictured, max_noise)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _overview(figure: Any, layers: Sequence[LayerReport], max_noise: float) -> None:
    condition, shift, noise = figure.subplots(1, 3, sharey=True)
    rows = range(len(layers))

    condition.plot(
        [layer.condition_before for layer in layers], rows, "ko", label="before the norm"
    )
    condition.plot([layer.condition_after for layer in layers], rows, "C0x", label="after it")
    if layers[0].suggestion.condition is not None:
        reached = [layer.suggestion.condition for layer in layers]
        condition.plot(reached, rows, "C2D", fillstyle="none", label="as suggested")
    condition.set(title="Condition number (1 is white)", xscale="log")
    condition.set_xlim(0.8, max(10, 1.2 * condition.get_xlim()[1]))
    condition.xaxis.set_minor_formatter("")

    shift.plot([layer.variance_shift for layer in layers], rows, "ko", label="moving against real")
    shift.plot([x.dropout_shift for x in layers], rows, "C3x", label="dropout on against off")
    shift.axvline(SHIFT_LIMIT, **_LIMIT, label="flagged beyond")
    shift.set(title="Variance shift (1 is none)")

    noises = [{x.group_size: x.relative_snd for x in judged(layer.candidates)} for layer in layers]
    sizes = sorted({size for own in noises for size in own})
    for size, marker, color in zip(sizes, cycle("os^DvP<>"), _shades(len(sizes), "viridis_r")):
        values = [own.get(size, np.nan) for own in noises]
        noise.plot(values, rows, marker, color=color, fillstyle="none", label=str(size))
    noise.axvline(max_noise, **_LIMIT, label="too noisy beyond")
    noise.set(title="ItN's relative SND by group size", xlim=(0, None))

    condition.set_yticks(rows, [_shortened(layer.name) for layer in layers], parse_math=False)
    condition.set_ylim(len(layers) - 0.5, -0.5)
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 2}
    for axes, columns in ((condition, 2), (shift, 2), (noise, 4)):
        axes.legend(ncols=columns, columnspacing=1, handletextpad=0.3, **below, **_LEGEND)


def _pictures(figure: Any, layer: LayerReport, max_noise: float) -> None:
    title = f"{layer.features} features, and {layer.samples:,.0f} samples in a batch"
    figure.suptitle(f"{_shortened(layer.name)}: {title}", fontweight="bold", parse_math=False)
    methods = dict.fromkeys([*_NAMES, *(each.method for each in layer.candidates)])
    colors = dict(zip(methods, cycle(_COLORS)))
    above, below = figure.subfigures(2, 1, height_ratios=(3, 2.3))
    noise, spectra = above.subplots(1, 2)
    _noise(noise, layer, colors, max_noise)
    _spectra(spectra, layer, colors)
    if layer.scatters:
        _scatters(below, layer.scatters, colors)


def _noise(axes: Any, layer: LayerReport, colors: dict[str, str], max_noise: float) -> None:
    for method, color in colors.items():
        own = {x.group_size: x.relative_snd for x in layer.candidates if x.method == method}
        if method == "bn":
            axes.axhline(own[1], color=color, label="BN")
        elif own:
            style = {"marker": "o", "markersize": 4, "color": color}
            axes.plot(list(own), list(own.values()), **style, label=_NAMES.get(method, method))
    axes.axhline(max_noise, **_LIMIT, label="too noisy above")
    has_noise = any(each.relative_snd for each in layer.candidates)
    axes.set(
        title="Noise that the batch adds", xscale="log", yscale="log" if has_noise else "linear"
    )
    axes.set(xlabel="Group size", ylabel="SND over the output's length")
    if has_noise:
        axes.yaxis.set(
            major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=""
        )
    sizes = [each.group_size for each in judged(layer.candidates)]
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), **_LEGEND)


def _spectra(axes: Any, layer: LayerReport, colors: dict[str, str]) -> None:
    spectra, chosen = layer.spectra or (), layer.suggestion
    shades = iter(_shades(sum(each.method == DEFAULT_METHOD for each in spectra), "Blues"))
    for each in spectra:
        if each.method is None:
            label, style = "input", {"color": "grey", "linestyle": ":"}
        else:
            label = _NAMES[each.method] + f", groups of {each.group_size}" * (each.method != "bn")
            style = {
                "color": next(shades) if each.method == DEFAULT_METHOD else colors[each.method]
            }
        is_chosen = (each.method, each.group_size) == (chosen.method, chosen.group_size)
        label += " (suggested)" * is_chosen
        axes.plot(
            each.numbers, each.values, linewidth=3 if is_chosen else 1.5, label=label, **style
        )
    axes.set(title="Spectrum (flat is white)", yscale="log")
    axes.set(xlabel="Principal axis", ylabel="Variance over the largest")
    axes.locator_params("x", integer=True, nbins=5)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), **_LEGEND)


def _scatters(figure: Any, scatters: Sequence[Scatter], colors: dict[str, str]) -> None:
    clouds = {each: np.array(each.points) - np.mean(each.points, axis=0) for each in scatters}
    batches, size = len(scatters[0].points), scatters[-1].group_size
    figure.suptitle(f"One sample's output in {batches} batches, less its mean, in groups of {size}")
    # PCA's axes turn from batch to batch, and at its scale the others would be dots.
    reach = max(np.abs(cloud).max() for each, cloud in clouds.items() if each.method != "pca")
    row = figure.subplots(1, len(clouds), squeeze=False)[0]
    for axes, each in zip(
        row, sorted(clouds, key=lambda x: list(colors).index(x.method)), strict=True
    ):
        axes.plot(*clouds[each].T, "o", color=colors[each.method], markersize=4, alpha=0.7)
        own = np.abs(clouds[each]).max()
        name = _NAMES.get(each.method, each.method) + " (wider view)" * bool(own > reach)
        limits = np.array([-1.15, 1.15]) * (max(own, reach) or 1)
        axes.set_title(name, fontsize="medium", parse_math=False)
        axes.set(xlim=limits, ylim=limits, aspect="equal", xlabel=f"Feature {each.features[0]}")
        axes.locator_params(nbins=3)
    row[0].set_ylabel(f"Feature {scatters[0].features[1]}")


def _shades(count: int, name: str) -> list[Any]:
    return list(colormaps[name](np.linspace(1, 0.35, count))[::-1])


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
