"""The result of a comparison, and the forms that it is shown and saved in."""

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bwref._arrays.checks import refuse
from bwref._naming import published_as
from bwref._tools import tables
from bwref._tools.comparison import verdict
from bwref._tools.comparison.runs import (
    Best,
    Run,
    Trial,
    best_of_each,
    by_factor,
    direction,
    final_score,
)
from bwref._version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


@published_as("bwref.comparison")
@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as tables, and shows as them in a notebook.

    Attributes:
        model: The model's name.
        metric: The name of the score.
        rises: Whether a higher score is better.
        best: For ``"bn"`` and each candidate, its results at the rate with the best final score.
            Its ``score`` and ``learning_rate`` are NaN if it diverged at every rate.
        target: The score of batch normalization's best epoch, at its best rate.
        winner: A key of ``best``, or None if it is too close to call, or if the best rate of the
            norm that is behind is still at the edge of its grid.
        advice: What to do, in words. If a candidate wins, the call that builds it comes last.
        notes: What else bears on the result.
        runs: Every finished run's ``name``, ``rate_factor``, ``learning_rate``, ``seed``,
            ``diverged`` and ``test_score``, and by epoch its ``scores`` and the ``steps`` and
            ``seconds`` so far.
        interrupted: Whether a ``KeyboardInterrupt`` ended the comparison early.
        version: That of the library which made the comparison.

    Fields of best:
        rate_factor: The multiple of the model's learning rate.
        learning_rate: The rate, or the schedule's peak.
        score: The final validation score, as a mean over the seeds.
        spread: Its standard deviation over the seeds.
        seeds: How many seeds finished.
        scores: The mean score after each epoch.
        test_score: The mean score on any ``test_data``.
        seconds_per_step: The median over all its epochs, without recalibration and validation.
        steps_to_target: The steps until the first epoch that reaches ``target``. It is None if
            none does, or if a PyTorch loop was scored only at its end.
        seconds_to_target: The time of those steps.
        at_edge: Whether the factor is the lowest or the highest that was tried.

    Too close to call:
        A lead must exceed what the choice of validation examples and of seeds can cause, added in
        squares. The first is two standard errors of the lead, whatever the metric, found by leaving
        out each of 32 parts of the examples in turn. The second is a one-sided t-test at 95%. With
        one seed it is 3% of the standard deviation of the examples' scores, which is 0.9 points at
        an accuracy of 90%. So the score's unit does not matter, unless PyTorch's ``evaluate``
        gives one number, from which these errors can only be guessed.

    Example:
        >>> import bwkeras, keras, numpy as np
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()])
        >>> model.compile("sgd", "mse", metrics=["mae"])
        >>> pair = (np.random.default_rng(0).normal(size=(96, 2)),) * 2
        >>> result = bwkeras.compare(model, pair, pair, epochs=1, rate_factors=[1], verbose=False)
        >>> result.metric, result.rises, list(result.best), len(result.runs)
        ('mae', False, ['bn', 'itn-cor-64'], 2)
    """

    model: str
    metric: str
    rises: bool
    best: dict[str, Best]
    target: float
    winner: str | None
    advice: str
    notes: tuple[str, ...]
    runs: tuple[Run, ...]
    interrupted: bool
    version: str = "0.1.0"  # whose pickles lack this field

    def __repr__(self) -> str:
        parts = ["\n".join([title, *tables.plain(rows)]) for title, rows in self._tables()]
        advice, *call = self.advice.split("\n")
        words = [textwrap.fill(each, 100) for each in (*self.notes, advice)]
        return "\n\n".join([*parts, "\n".join([*words, *call])])

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{escape(t)}</b></p>\n{tables.html(rows)}" for t, rows in self._tables()]
        advice, *call = self.advice.split("\n", 1)
        parts += [f"<p>{escape(each)}</p>\n" for each in (*self.notes, advice)]
        return "".join([*parts, *(f"<pre>{escape(each)}</pre>\n" for each in call)])

    def plot(self) -> "Figure":
        """The final score by rate, and the curves by steps and seconds, as a matplotlib figure."""
        try:
            from bwref._tools.comparison.plot import draw
        except ModuleNotFoundError as error:
            raise ImportError("Plots need matplotlib: run `pip install matplotlib`") from error
        return draw(self.runs, self.best, self.metric, self.target)

    def to_json(self) -> str:
        """Every attribute, as strict JSON. A number that is not finite is null."""
        document = _finite({"format_version": FORMAT_VERSION, **asdict(self)})
        return json.dumps(document, indent=2, allow_nan=False) + "\n"

    def save(self, path: str | PathLike[str]) -> None:
        """Write a ``.json`` or ``.png`` file, as the suffix says."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            Path(path).write_bytes(self.to_json().encode())
        elif suffix == ".png":
            self.plot().savefig(path)
        else:
            raise refuse("path", str(path), "a name that ends in .json or .png")

    def _tables(self) -> list[tuple[str, tables.Rows]]:
        rates = dict(sorted((run.rate_factor, run.learning_rate) for run in self.runs))
        # Models that were compiled with rates of their own share only the factors.
        shared = all(rates[run.rate_factor] == run.learning_rate for run in self.runs)
        grid = [["norm", *(f"{rates[f]:.3g}" if shared else f"× {f:.3g}" for f in rates)]]
        for name in self.best:
            own = by_factor(self.runs, name)
            grid.append([name, *(_score(final_score(own[f])) if f in own else "" for f in rates)])

        tested = ["test"] * any(each.test_score is not None for each in self.best.values())
        header = ["norm", "rate", self.metric, "spread", *tested, "ms a step"]
        rows = [[*header, "steps to bn's best", "seconds"]]
        for name, each in self.best.items():
            cells = [
                _cell(each.learning_rate, ".3g"),
                _score(each.score),
                _cell(each.spread, ".2g"),
                *(_cell(each.test_score, "#.4g") for _ in tested),
                _cell(1e3 * each.seconds_per_step, ".1f"),
                _cell(each.steps_to_target, ","),
                _cell(each.seconds_to_target, ".1f"),
            ]
            rows.append([name, *cells])
        title = f"Final validation {self.metric} of {self.model}, by learning rate"
        return [(title, grid), ("At each norm's best rate", rows)]


def note_on_statistics(*, recalibrated: bool) -> str:
    if recalibrated:
        return "The scores are with recalibrated statistics: call `recalibrate` after training."
    return "The scores are with the moving statistics, as training left them."


def conclude(
    trials: Sequence[Trial],
    planned: int,
    *,
    model: str,
    metric: str,
    rises: bool | None,
    rates: Mapping[str, float],
    max_extra_rates: int,
    notes: Sequence[str],
    calls: Mapping[str, str],
) -> Comparison:
    """The result of the finished trials, whose factors multiply each norm's one of ``rates``.

    ``calls`` has the code that builds each candidate.
    """
    notes, higher = list(notes), direction(trials, rises)
    if interrupted := len(trials) < planned:
        notes.append(f"Interrupted after {len(trials)} of {planned} runs.")
    if rises is None:
        notes.append(
            f"A {'higher' if higher else 'lower'} {metric} is taken to be better, from how it "
            "moved with the loss. Pass `mode` if that is wrong."
        )
    runs = tuple(trial.as_run(rates[trial.name]) for trial in trials)
    best, target = best_of_each(runs, 1 if higher else -1)
    winner, advice = verdict.judge(trials, best, metric, higher)
    edges = verdict.edges(runs, best, None if interrupted else max_extra_rates)
    advice = " ".join([advice, *edges])
    if winner and winner in calls:
        advice += f"\nBuild it with:\n    {calls[winner]}"
    findings = (best, target, winner, advice, tuple(notes), runs)
    return Comparison(model, metric, higher, *findings, interrupted, __version__)


def _score(value: float) -> str:
    return "diverged" if math.isnan(value) else f"{value:#.4g}"


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None or math.isnan(value) else format(value, form)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
