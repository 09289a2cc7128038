"""The result of a diagnosis, and the forms that it is shown and saved in."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bwref._arrays.checks import check_choice, refuse
from bwref._naming import published_as
from bwref._tools.diagnosis import advice, sections
from bwref._tools.diagnosis.applying import follow
from bwref._tools.diagnosis.findings import LayerReport
from bwref._tools.diagnosis.fitted import FittedReport

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere }
img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 0.2rem 0.8rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
"""


@published_as("bwref.report")
@dataclass(frozen=True, repr=False)
class Report:
    """What `diagnose` found. It prints as tables, and shows as them in a notebook.

    Attributes:
        model: The model's name.
        batch_size: As given to `diagnose`.
        num_batches: How many batches were run.
        layers: One entry for each call of a norm layer, in the order of the calls.
        notes: What was left out and why, and any advice that concerns no norm.
        max_noise: The largest relative SND that the suggestions allowed.
        max_group_size: The largest groups that they allowed.
        version: That of the library which made the report.
        fitted: For each `Whitening` and `PatchWhitening`, its ``name``, its output's largest
            ``variance``, the length ``offset`` of its output's mean, and whether it is ``flagged``
            as far from white: by a variance that is 3 times off, or by a large mean.

    Fields of layers:
        name: The layer's path in the model. ``method``, ``group_size`` and ``features`` are its
            settings.
        samples: The unmasked feature vectors in a batch.
        samples_per_feature: That number over ``features``.
        rank: Of the input's covariance. It cannot exceed the number of samples seen.
        condition_before: The input's condition number, within that rank. The axes are found in
            half of the examples and measured in the other half, so that chance does not inflate it.
            With few examples for the features, it errs low.
        condition_after: The output's, before scale and shift.
        variance_shift: ``max(real / moving, moving / real)`` of the total variance, with dropout
            off. A layer that averages G is compared by its output's variance.
        dropout_shift: The same ratio between dropout on and off. Any noise that only training has
            counts as dropout.
        mean_shift: How far the moving mean puts the output off, in the output's deviations.
        matrix_shift: The same for the moving variances and correlations.
        shift_cause: None, unless ``variance_shift`` exceeds 1.2, or one of the last two exceeds 0.1
            by more than the sampling error. Then it is ``"dropout"`` if ``dropout_shift``
            exceeds 1.1, and otherwise ``"statistics"``.
        candidates: For each ``method`` and each ``group_size`` of 4, 16, 64 and 256, the ``snd``,
            and the ``relative_snd``, which is that over the output's length. ``"itn-cor"`` has
            its default shrinkage.
        suggestion: A ``method``, a ``group_size``, the ``reason`` for them, and the ``condition``
            number that they would reach on this data.
        spectra: Of the input, and of the output of BN, ItN and ZCA. Each has a ``method``, a
            ``group_size``, and up to 96 eigenvalues' ``numbers`` and ``values``, over the largest.
        scatters: For each ``method``, in groups of 64 at most, the ``points`` that two ``features``
            of one sample's output take in each batch.

    Example:
        >>> import bwkeras, keras, numpy as np
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        >>> x = np.random.default_rng(0).normal(size=(500, 3))
        >>> bwkeras.diagnose(model, x, batch_size=250).layers[0].suggestion.reason
        'the features are hardly correlated'
    """

    model: str
    batch_size: int
    num_batches: int
    layers: tuple[LayerReport, ...]
    notes: tuple[str, ...]
    # The pickles of version 0.1 lack these fields.
    max_noise: float = 0.25
    max_group_size: int | None = None
    version: str = "0.1.0"
    fitted: tuple[FittedReport, ...] = ()

    def __repr__(self) -> str:
        return "\n\n".join([self._title, *map(sections.as_text, self._sections)])

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self._title)}</b></p>\n{self._html_tables}"

    def apply(self, model: Any, data: Any, *, keep_predictions: bool = True) -> Any:
        """A copy of the model in which each batch norm follows its suggestion.

        A layer that is called several times gets its most cautious one. Frozen layers stay as they
        are, and so do `BatchWhitening` layers, with a warning if their suggestion differs.

        Args:
            model: The model that was diagnosed. It is not changed.
            data: Its inputs, as for `convert`, which set the new layers' moving statistics.
            keep_predictions: Whether the new layers get a coloring that makes them predict what
                the old ones did. Turn it off to train from the start, with a plain scale and shift.

        Returns:
            The new model, which in Keras is not compiled. Find its learning rate with `compare`.
        """
        recovery = "group_coloring" if keep_predictions else "scale_shift"
        return follow(model, self.layers, data, recovery=recovery, batch_size=self.batch_size)

    def plot(self, layer: str | None = None) -> "Figure":
        """The report as a matplotlib figure.

        It has each layer's conditioning, variance shift and noise. Below come the paper's pictures
        for the layer whose suggestion would gain most: the SND by method and group size (its
        Figure 4a), the spectrum before and after whitening (4b), and one sample's scatter (1).

        Args:
            layer: A layer's name, to draw those pictures for it alone.
        """
        if not self.layers:
            raise ValueError("The report has no norm layer to plot")
        if layer is None:
            return _draw(self.layers, self.max_noise, _most_to_gain(self._pictured))
        named = {each.name: each for each in self._pictured}
        return _draw((), self.max_noise, named[check_choice("layer", layer, list(named))])

    def to_json(self) -> str:
        """Every number of the report, as strict JSON."""
        fields = asdict(self)
        # A report that an earlier version stored gives what it gave then.
        for part in (part for layer in fields["layers"] for part in (layer, layer["suggestion"])):
            for name in ("matrix_shift", "spectra", "scatters", "condition"):
                if name in part and part[name] is None:
                    del part[name]
        if not self.fitted:
            del fields["fitted"]
        rule = advice.rule(fields.pop("max_noise"), fields.pop("max_group_size"))
        document = {"format_version": FORMAT_VERSION, "rule": rule, **fields}
        return json.dumps(document, indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        """One page with the tables and each layer's pictures, which needs no other file."""
        title, overview = escape(self._title), ""
        if self.layers:
            overview = _image(_draw(self.layers, self.max_noise, None), "The tables, by layer")
        pictures = "".join(
            f"<details><summary>{escape(layer.name)}</summary>\n"
            f"{_image(self.plot(layer.name), 'Noise, spectra and one sample')}</details>\n"
            for layer in self._pictured
        )
        pictures = pictures and f"<h2>The paper's pictures for each layer</h2>\n{pictures}"
        return (
            '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>\n"
            f"{overview}{self._html_tables}{pictures}</html>\n"
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write a ``.json``, ``.html`` or ``.png`` file, as the suffix says."""
        writers = {
            ".json": lambda: self.to_json().encode(),
            ".html": lambda: self.to_html().encode(),
            ".png": lambda: _png(self.plot()),
        }
        suffix = Path(path).suffix.lower()
        if suffix not in writers:
            raise refuse("path", str(path), "a name that ends in .json, .html or .png")
        Path(path).write_bytes(writers[suffix]())

    @property
    def _title(self) -> str:
        return f"Diagnosis of {self.model} at batch size {self.batch_size}"

    @property
    def _sections(self) -> list[sections.Section]:
        rule = advice.rule(self.max_noise, self.max_group_size)
        return sections.of(self.layers, self.fitted, self.notes, rule)

    @property
    def _pictured(self) -> list[LayerReport]:
        return [layer for layer in self.layers if layer.spectra]

    @property
    def _html_tables(self) -> str:
        return "".join(map(sections.as_html, self._sections))


def _most_to_gain(layers: Sequence[LayerReport]) -> LayerReport | None:
    return max(
        layers, key=lambda x: x.condition_after / (x.suggestion.condition or 1), default=None
    )


def _draw(
    layers: Sequence[LayerReport], max_noise: float, pictured: LayerReport | None
) -> "Figure":
    try:
        from bwref._tools.diagnosis import plot
    except ModuleNotFoundError as error:
        raise ImportError("Plots need matplotlib: run `pip install matplotlib`") from error
    return plot.draw(layers, max_noise, pictured)


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _image(figure: "Figure", description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(_png(figure)).decode()}"
    return f'<img alt="{description}" src="{source}">\n'
