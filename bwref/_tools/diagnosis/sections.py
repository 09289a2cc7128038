"""A diagnosis as tables of text, and those as plain text or HTML."""

import textwrap
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from bwref._tools import tables
from bwref._tools.diagnosis.findings import SHIFT_LIMIT, LayerReport
from bwref._tools.diagnosis.fitted import FittedReport

_CAUSES = {
    "dropout": "Dropout, or other noise that only training has, changes its variance by a factor "
    "of {layer.dropout_shift:.2f}. Move the dropout after the last norm, replace it with Uout, or "
    "estimate the statistics again with dropout off.",
    "statistics": "Dropout does not explain this: the statistics lag behind the weights, or this "
    "data is not distributed or preprocessed as the training data was.",
}
_CURE = "To cure a lag, call `recalibrate`, or in Keras train with `callbacks.Recalibrate`."


class Section(NamedTuple):
    title: str
    rows: list[list[str]]  # the header first
    paragraphs: list[str]


def label(method: str, group_size: int) -> str:
    return method if method == "bn" else f"{method}-{group_size}"


def of(
    layers: Sequence[LayerReport], fitted: Sequence[FittedReport], notes: Sequence[str], rule: str
) -> list[Section]:
    if not layers:
        return [_fitted(fitted, notes)]
    measured = [_conditioning(layers, notes), _shift(layers), _noise(layers)]
    return [*([_fitted(fitted, ())] if fitted else []), *measured, _suggestions(layers, rule)]


def _fitted(layers: Sequence[FittedReport], notes: Sequence[str]) -> Section:
    rows = [
        [layer.name, _number(layer.variance), _number(layer.offset), "not white" * layer.flagged]
        for layer in layers
    ]
    warnings = [
        f"{layer.name}: the output is far from white, which would be a largest variance near 1 and "
        "a mean near 0. This data is not scaled as the data that the layer was fitted to, as with "
        "0 to 1 against 0 to 255. Or that data was too little, or `epsilon` swamps its variance."
        for layer in layers
        if layer.flagged
    ]
    header = ["layer", "largest variance", "length of the mean", "flag"]
    return Section("Outputs of fitted layers", [header, *rows], [*warnings, *notes])


def _conditioning(layers: Sequence[LayerReport], notes: Sequence[str]) -> Section:
    header = [
        "layer",
        "norm",
        "features",
        "samples per feature",
        "rank",
        "condition before",
        "after",
    ]
    rows = [
        [
            layer.name,
            label(layer.method, layer.group_size),
            str(layer.features),
            _number(layer.samples_per_feature),
            str(layer.rank),
            *map(_number, [layer.condition_before, layer.condition_after]),
        ]
        for layer in layers
    ]
    return Section("Conditioning", [header, *rows], list(notes))


def _shift(layers: Sequence[LayerReport]) -> Section:
    columns = {"variance shift": "variance_shift", "from dropout": "dropout_shift"}
    columns |= {"mean shift": "mean_shift"}
    columns |= {} if layers[0].matrix_shift is None else {"matrix shift": "matrix_shift"}
    rows = [
        [
            layer.name,
            *(f"{getattr(layer, field):.2f}" for field in columns.values()),
            layer.shift_cause or "",
        ]
        for layer in layers
    ]
    warnings = [
        f"{layer.name}: {_symptom(layer)}. " + _CAUSES[layer.shift_cause].format(layer=layer)
        for layer in layers
        if layer.shift_cause
    ]
    measured = [layer for layer in layers if layer.matrix_shift is not None]
    warnings += [_CURE] * any(layer.shift_cause == "statistics" for layer in measured)
    return Section("Moving against real statistics", [["layer", *columns, "flag"], *rows], warnings)


def _symptom(layer: LayerReport) -> str:
    if layer.variance_shift > SHIFT_LIMIT or layer.matrix_shift is None:
        return f"the moving variance is off by a factor of {layer.variance_shift:.2f}"
    matrix = "variances" if layer.group_size == 1 else "variances and correlations"
    return (
        f"the moving mean puts the output off by {layer.mean_shift:.0%}, and the moving {matrix} "
        f"by {layer.matrix_shift:.0%}"
    )


def _noise(layers: Sequence[LayerReport]) -> Section:
    methods = list(dict.fromkeys(x.method for x in layers[0].candidates if x.method != "bn"))
    rows = [["layer", "group size", "bn", *methods]]
    for layer in layers:
        cells = {
            (each.method, each.group_size): f"{each.snd:.3g} ({each.relative_snd:.2f})"
            for each in layer.candidates
        }
        name, standardized = layer.name, cells["bn", 1]
        for size in (size for method, size in cells if method == methods[0]):
            rows.append([name, str(size), standardized, *(cells[m, size] for m in methods)])
            name = standardized = ""
    return Section("SND (relative to the output's length)", rows, [])


def _suggestions(layers: Sequence[LayerReport], rule: str) -> Section:
    has_conditions = layers[0].suggestion.condition is not None
    rows = [["layer", "suggested", *["condition would be"] * has_conditions, "because"]]
    for layer in layers:
        chosen = layer.suggestion
        reached = [] if chosen.condition is None else [_number(chosen.condition)]
        rows.append([layer.name, label(chosen.method, chosen.group_size), *reached, chosen.reason])
    return Section("Suggestions", rows, [rule])


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"


def as_text(section: Section) -> str:
    lines = tables.plain(section.rows)
    paragraphs = [textwrap.fill(paragraph, 100) for paragraph in section.paragraphs]
    return "\n\n".join(["\n".join([section.title, *lines]), *paragraphs])


def as_html(section: Section) -> str:
    paragraphs = "".join(f"<p>{escape(paragraph)}</p>\n" for paragraph in section.paragraphs)
    return f"<h2>{escape(section.title)}</h2>\n{tables.html(section.rows)}{paragraphs}"
