"""Checking the arguments, and running every norm at every rate and seed."""

import itertools
import math
import numbers
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import keras
import numpy as np

from bwkeras._comparison import verdict
from bwkeras._comparison.contender import Contender, Epoch, Inputs
from bwkeras._comparison.feeds import MAX_RECORDED_BYTES, Source
from bwkeras._comparison.recipe import Recipe
from bwkeras._comparison.result import Comparison
from bwkeras._comparison.runs import BASELINE, Run, best_of_each
from bwkeras._inspect.layers import require_built
from bwkeras._surgery import graph
from bwkeras._surgery.convert import convert
from bwref.internal import check_choice, check_count, refuse


class _Finished(NamedTuple):
    name: str
    factor: float
    seed: int
    epochs: list[Epoch]
    test_score: float | None


def compare(
    model: keras.Model,
    data: Any,
    validation_data: Any,
    *,
    epochs: int,
    batch_size: int | None = None,
    candidates: Mapping[str, Mapping[str, Any]] | None = None,
    rate_factors: Iterable[float] = (1 / 3, 1, 3, 10),
    seeds: int = 1,
    test_data: Any = None,
    mode: str = "auto",
    verbose: bool = True,
) -> Comparison:
    """Find whether whitening helps a model, and at which learning rate.

    Copies of the model, as it is and converted, are trained from its present weights on the same
    batches, at each multiple of its learning rate. The model itself is not changed. A run that
    diverges is a result, and after a ``KeyboardInterrupt`` the finished runs are returned.

    Args:
        model: A compiled Sequential or Functional model with ``BatchNormalization``. Its optimizer,
            schedule, loss and first metric are used. Without a metric, the score is the loss.
        data: ``(x, y)``, ``(x, y, sample_weight)``, or batches that can be read again: a
            ``tf.data.Dataset``, a ``PyDataset`` or a ``DataLoader``.
        validation_data: Likewise. It is scored after each epoch, and chooses the rates.
        epochs: Of each run.
        batch_size: For arrays, 32 by default. Batches keep their own.
        candidates: For each name, arguments for `convert`. The default is ``{"itn": {}}``. The
            model as given always runs, as ``"bn"``.
        rate_factors: What to multiply the learning rate, or its whole schedule, by.
        seeds: How often to repeat each run, with other batches and other dropout.
        test_data: Scored at the end of each run, and used for no choice.
        mode: ``"max"`` if a higher score is better, or ``"min"``. By default Keras's metrics say
            which, and any other is taken to improve as the loss falls.
        verbose: Whether to show progress.

    Returns:
        A `Comparison`, which prints as a table, shows in a notebook, plots and saves.

    How it runs:
        - Every run has a new optimizer, at step 0. Callbacks are no part of a compiled model, so a
          schedule must be the optimizer's.
        - A seed fixes the batches and the dropout, for all norms and rates alike. It does not
          change the initial weights.
        - A stream is recorded to a temporary file, once for each seed, so that all runs get the
          same shuffling and augmentation. If its epochs exceed 4 GiB, each run reads it anew, and a
          note says so. A generator is refused.
        - Each norm has one copy of the model, so memory does not grow with the number of runs.
        - A run ends when its loss or score is not finite. A rate at which any seed diverged is
          never the best.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
        >>> model.compile(keras.optimizers.SGD(0.01), "mse")
        >>> pair = (x, 3 * x)
        >>> result = compare(model, pair, pair, epochs=2, rate_factors=[1, 10], verbose=False)
        >>> result.best["bn"].learning_rate
        0.1
    """
    require_built(model)
    recipe, factors = Recipe(model), _checked_factors(rate_factors)
    epochs, seeds = check_count("epochs", epochs, 1), check_count("seeds", seeds, 1)
    size = None if batch_size is None else check_count("batch_size", batch_size, 1)
    check_choice("mode", mode, ("auto", "max", "min"))
    training, validation = (
        Source("data", model, data, size),
        Source("validation_data", model, validation_data, size),
    )
    test = None if test_data is None else Source("test_data", model, test_data, size)
    if size and training.arrays is None:
        raise refuse("batch_size", size, "None, since `data` comes in batches of its own")
    contenders = {
        name: Contender(copy, recipe) for name, copy in _copies(model, candidates).items()
    }

    finished: list[_Finished] = []
    notes, total = [], len(contenders) * len(factors) * seeds
    with recipe.lending_metrics(), ExitStack() as kept:
        held_out = validation.feed(kept, 1, None)
        scored = validation.for_fit(held_out), test and test.for_fit(test.feed(kept, 1, None))
        try:
            for seed in range(seeds):
                with ExitStack() as files:
                    feed = training.feed(files, epochs, seed)
                    inputs = Inputs(feed, training.for_fit(feed), *scored)
                    for contender in () if seed else contenders.values():
                        contender.warm_up(inputs)
                    # The norms take turns, so that an interrupt or a busy spell treats them alike.
                    for factor, name in itertools.product(factors, contenders):
                        label = f"Run {len(finished) + 1} of {total}: {name}, rate × {factor:.3g}"
                        progress = _Progress(
                            f"{label}, seed {seed}", contenders[name].metric, verbose
                        )
                        tested = contenders[name].train(inputs, factor, seed, epochs, progress.add)
                        finished.append(_Finished(name, factor, seed, progress.epochs, tested))
                        progress.end()
        except KeyboardInterrupt:
            if not finished:
                raise
            notes.append(f"Interrupted after {len(finished)} of {total} runs.")
    if feed is None:
        notes.append(
            f"The epochs of `data` are more than the {MAX_RECORDED_BYTES >> 30} GiB that are "
            "recorded, so each run read them anew. Where it shuffles, their order differed."
        )
    examples = None if held_out is None else held_out.examples
    return _result(model, recipe, contenders[BASELINE], finished, mode, examples, notes, total)


def _checked_factors(rate_factors: Any) -> list[float]:
    factors = list(rate_factors) if isinstance(rate_factors, Iterable) else [rate_factors]
    if not (
        factors and all(isinstance(f, numbers.Real) and 0 < float(f) < math.inf for f in factors)
    ):
        raise refuse("rate_factors", rate_factors, "one or more positive numbers")
    return sorted(set(map(float, factors)))


def _copies(model: keras.Model, candidates: Any) -> dict[str, keras.Model]:
    candidates = {"itn": {}} if candidates is None else candidates
    well_formed = isinstance(candidates, Mapping) and all(
        isinstance(name, str) and isinstance(each, Mapping) for name, each in candidates.items()
    )
    if not (well_formed and candidates) or BASELINE in candidates:
        allowed = "a dict from names, other than 'bn', to dicts of arguments for `convert`"
        raise refuse("candidates", candidates, allowed)
    copies = {
        name: convert(model, **{"verbose": False, **each}) for name, each in candidates.items()
    }
    return {BASELINE: graph.rebuild(model, lambda _: {}, keep_class=True)[0], **copies}


class _Progress:
    """Keeps a run's epochs, and shows them on one line."""

    def __init__(self, label: str, metric: str, verbose: bool) -> None:
        self._label, self._metric, self._verbose = label, metric, verbose
        self._live = verbose and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        self.epochs: list[Epoch] = []
        if self._live:
            print(label, end="", flush=True)

    def add(self, epoch: Epoch) -> None:
        self.epochs.append(epoch)
        if self._live:
            print(f"\r{self._line}", end="", flush=True)

    def end(self) -> None:
        if self._verbose:
            print("" if self._live else self._line, flush=True)

    @property
    def _line(self) -> str:
        last = self.epochs[-1]
        score = (
            "diverged".ljust(len(self._metric) + 7)
            if last.diverged
            else f"{self._metric} {last.score:#.4g}"
        )
        return f"{self._label}, epoch {len(self.epochs)}: {score}"


def _result(
    model: keras.Model,
    recipe: Recipe,
    baseline: Contender,
    finished: Sequence[_Finished],
    mode: str,
    examples: int | None,
    notes: list[str],
    total: int,
) -> Comparison:
    metric, rises = baseline.metric, baseline.rises if mode == "auto" else mode == "max"
    if rises is None:
        rises = _rises_as_the_loss_falls([epoch for run in finished for epoch in run.epochs])
        notes.append(
            f"A {'higher' if rises else 'lower'} {metric} is taken to be better, from how it moved "
            "with the loss. Pass `mode` if that is wrong."
        )
    peak = recipe.peak_rate(max(sum(epoch.steps for epoch in run.epochs) for run in finished))
    runs = tuple(
        Run(
            name=run.name,
            rate_factor=run.factor,
            learning_rate=float(f"{run.factor * peak:.12g}"),
            seed=run.seed,
            diverged=run.epochs[-1].diverged,
            scores=tuple(epoch.score for epoch in run.epochs),
            steps=tuple(itertools.accumulate(epoch.steps for epoch in run.epochs)),
            seconds=tuple(itertools.accumulate(epoch.seconds for epoch in run.epochs)),
            test_score=run.test_score,
        )
        for run in finished
    )
    best, target = best_of_each(runs, 1 if rises else -1)
    winner, advice = verdict.judge(best, metric, rises, examples)
    advice = " ".join([advice, *verdict.edges(best, sorted({run.rate_factor for run in runs}))])
    return Comparison(
        model.name,
        metric,
        rises,
        best,
        target,
        winner,
        advice,
        tuple(notes),
        runs,
        len(runs) < total,
    )


def _rises_as_the_loss_falls(epochs: Sequence[Epoch]) -> bool:
    """By ranks, so that one run with a huge loss does not decide."""
    pairs = np.array([(e.training_loss, e.training_score) for e in epochs if not e.diverged])
    if len(pairs) < 2:
        return False
    loss, score = pairs.argsort(axis=0, kind="stable").argsort(axis=0).T
    return bool(np.sum((loss - loss.mean()) * score) < 0)
