"""`compare` for PyTorch modules: checking the arguments, and joining the parts."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from bwref._arrays.checks import check_choice, check_count, refuse
from bwref._tools import comparison
from bwref._tools.adapter import advice_on_pixels
from bwref._tools.comparison import BASELINE, Comparison, Epoch, Trial
from bwref.torch._surgery import tree
from bwref.torch._surgery.adapter import TorchAdapter, left_unchanged
from bwref.torch._surgery.lineup import Lineup
from bwref.torch._surgery.training import Scorer, Training, recalibratable


def compare(
    module: nn.Module | Callable[[], nn.Module],
    train: Callable[[Any, float], Any],
    evaluate: Callable[[Any], Any],
    *,
    data: Any,
    mode: str,
    candidates: Mapping[str, Mapping[str, Any] | Callable[[], nn.Module]] | str | None = None,
    rate_factors: Iterable[float] = (1 / 3, 1, 3, 10),
    max_extra_rates: int = 4,
    seeds: int = 1,
    recalibrate: bool = True,
    verbose: bool = True,
) -> Comparison:
    """Find whether whitening helps a module, and at which learning rate, with your own loop.

    Copies of the module, as it is and converted, are trained from its present weights at each
    multiple of your learning rate. The module and the global random state are left unchanged. A run
    that diverges is a result, and after a ``KeyboardInterrupt`` the finished runs are returned.

    Args:
        module: A module with batch norms, which ``copy.deepcopy`` can copy. Or a function that
            returns one.
        train: ``train(copy, rate_factor)`` makes an optimizer, with your learning rate times the
            factor, and trains the copy in place. If it has a ``yield`` after each epoch, the copy
            is scored there too, which gives the steps and seconds to batch norm's best.
        evaluate: ``evaluate(copy)`` returns the validation score. It is called in ``eval()`` and
            without gradients. Best is a tensor with a score for each example, whose mean counts,
            since its sampling error can then be measured. For one number that is estimated: as an
            accuracy's for a score that rises towards 1, 100 or 1,000, and otherwise as a loss's.
        data: Training inputs, as for `recalibrate`. Each score is taken with the statistics of the
            first 4,096 examples, so shuffle a ``DataLoader``. Frozen norms keep theirs.
        mode: ``"max"`` if a higher score is better, or ``"min"``.
        candidates: As for `bwkeras.compare`: for each name, arguments for `convert`, or a function
            that returns a module. The module as given always runs, as ``"bn"``.
        rate_factors: The factors that ``train`` gets. A single one tunes nothing.
        max_extra_rates: While a norm's best rate is its highest or lowest, it gets another, 3 times
            further out. This is the most that each norm gets.
        seeds: How often to repeat each run. Each starts by seeding the global generators of
            PyTorch, NumPy and Python, so runs with one seed get the same batches and dropout.
            Modules that a function builds get other initial weights with each seed.
        recalibrate: Whether to score with recalibrated statistics, as for `bwkeras.compare`.
        verbose: Whether to show progress.

    Returns:
        A `bwref.Comparison`, which prints as a table, shows in a notebook, plots and saves.

    How it runs:
        - A candidate that replaces trained norms is converted with ``data``, from a recalibrated
          copy, so that it starts from the same predictions. Otherwise it gets the default layer.
        - Steps and rates are read from your ``torch.optim`` optimizers, and the seconds include all
          that ``train`` does.
        - A ``train`` that ignores the factor, or does not train its copy, is refused. So is an
          ``evaluate`` that does not run its copy.
        - ``data`` and the score before training must be finite.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> x = torch.randn(256, 4)
        >>> def errors(model):
        ...     return (model(x) - 3 * x) ** 2
        >>> def train(model, rate_factor):
        ...     optimizer = torch.optim.SGD(model.parameters(), 0.01 * rate_factor)
        ...     for step in range(3):
        ...         optimizer.zero_grad()
        ...         errors(model).mean().backward()
        ...         optimizer.step()
        ...         yield
        >>> settings = {"mode": "min", "rate_factors": [10], "verbose": False}
        >>> result = compare(nn.BatchNorm1d(4), train, errors, data=x, **settings)
        >>> result.best["bn"].learning_rate, result.best["bn"].steps_to_target
        (0.1, 3)
    """
    if not comparison.is_build(module, nn.Module):
        tree.require_module(module)
    for name, function in (("train", train), ("evaluate", evaluate)):
        if not callable(function):
            raise refuse(name, function, "a function")
    rises = check_choice("mode", mode, ("max", "min")) == "max"
    factors, seeds = comparison.checked_factors(rate_factors), check_count("seeds", seeds, 1)
    max_extra_rates = check_count("max_extra_rates", max_extra_rates, 0)
    chosen = comparison.checked_candidates(candidates, TorchAdapter.selector, nn.Module)
    rates: dict[float, set[float]] = {}  # those of batch norm's runs, by their factor

    lineup = Lineup(module, chosen, data)
    baseline, scorer = (
        lineup.baseline,
        Scorer(evaluate, lineup.sample, rises=rises, recalibrates=recalibrate),
    )
    starts = lineup.starts(0)
    with left_unchanged(baseline):
        for start in starts.values():
            scorer.check(start, recalibratable(start))
        if recalibrate:
            lineup.require_distinct()

        def run(trial: Trial, report: Callable[[Epoch], None]) -> None:
            training = Training(baseline, lineup.starts(trial.seed)[trial.name])
            training.run(train, scorer, trial, report)
            # Only the first run, which is batch norm's, shows which norms the loop keeps frozen.
            lineup.match_statistics(training.moved_norms(), scorer)
            if trial.name == BASELINE and training.rates and trial.factor not in rates:
                if training.rates in rates.values():
                    raise ValueError(
                        "`train` ignores its second argument: two factors gave the same learning "
                        "rates. Multiply your rate, or your whole schedule, by it."
                    )
                rates[trial.factor] = training.rates

        trials, planned = comparison.search(
            run,
            list(starts),
            factors,
            seeds=seeds,
            max_extra_rates=max_extra_rates,
            metric="score",
            rises=rises,
            verbose=verbose,
        )

    distinct = _without_repeats(trials)
    has_curves = any(len(trial.epochs) > 1 for trial in trials)
    notes = {
        comparison.note_on_statistics(recalibrated=recalibrate): True,
        "`evaluate` gives one number, so its sampling error is only estimated from the number of "
        "examples. Return a score for each example to have it measured.": any(
            trial.standard_error for trial in trials
        ),
        "Each run was scored only once. For the steps and seconds to bn's best, `train` must "
        "`yield` several times, such as after each epoch.": not has_curves,
        "No learning rate of a `torch.optim` optimizer was seen, so the rates shown are the "
        "factors. Without such an optimizer, each epoch counts as one step.": not rates,
        "All seeds gave the same scores, so they count as one. Does `train` set a seed of its "
        "own?": len(distinct) < len(trials),
    }
    result = comparison.conclude(
        distinct,
        planned - len(trials) + len(distinct),
        model=type(baseline).__name__,
        metric="score",
        rises=rises,
        rates=dict.fromkeys(starts, _own_rate(rates, trials)),
        max_extra_rates=max_extra_rates,
        notes=[
            *([] if chosen.builds else advice_on_pixels(TorchAdapter(baseline))),
            *comparison.notes_on_starts(lineup.trained),
            *(note for note, applies in notes.items() if applies),
        ],
        calls=chosen.calls("bwref.torch", lineup.trained),
    )
    if has_curves:
        return result
    unseen: dict[str, Any] = {"steps_to_target": None, "seconds_to_target": None}
    return replace(result, best={name: replace(x, **unseen) for name, x in result.best.items()})


def _without_repeats(trials: Sequence[Trial]) -> Sequence[Trial]:
    """Only the first seed's trials if no other's differ, since their spread of 0 would mislead."""
    firsts = [trial for trial in trials if trial.seed == 0]
    outcomes = {(x.name, x.factor, str([epoch.score for epoch in x.epochs])) for x in trials}
    return firsts if len(outcomes) == len(firsts) else trials


def _own_rate(rates: Mapping[float, set[float]], trials: Sequence[Trial]) -> float:
    """The peak of the rate that the factors multiply, or 1 if none was seen."""
    if not rates:
        return 1.0
    # A run that diverged may have stopped before its schedule's peak.
    diverged = {x.factor for x in trials if x.name == BASELINE and x.epochs[-1].diverged}
    factor = min(rates, key=lambda factor: (factor in diverged, abs(math.log(factor))))
    return max(rates[factor]) / factor
