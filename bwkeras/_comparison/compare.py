"""`compare` for Keras models: checking the arguments, and joining the parts."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import keras
import numpy as np

from bwkeras._comparison.compiling import CompileSettings
from bwkeras._comparison.contender import Contender, Inputs
from bwkeras._comparison.feeds import MAX_RECORDED_BYTES, Source
from bwkeras._comparison.lineup import Lineup, built
from bwkeras._inspect.layers import require_usable
from bwkeras._inspect.norms import KerasNorm
from bwkeras._surgery.adapter import KerasAdapter
from bwkeras._surgery.recalibrate import recalibratable
from bwref.internal import adapter, check_choice, check_count, comparison, refuse


def compare(
    model: keras.Model | Callable[[], keras.Model],
    data: Any,
    validation_data: Any,
    *,
    epochs: int,
    batch_size: int | None = None,
    candidates: Mapping[str, Mapping[str, Any] | Callable[[], keras.Model]] | str | None = None,
    rate_factors: Iterable[float] = (1 / 3, 1, 3, 10),
    max_extra_rates: int = 4,
    seeds: int = 1,
    test_data: Any = None,
    mode: str = "auto",
    recalibrate: bool = True,
    verbose: bool = True,
) -> comparison.Comparison:
    """Find whether whitening helps a model, and at which learning rate.

    Copies of the model, as it is and converted, are trained from its present weights on the same
    batches, at each multiple of its learning rate. The model itself is not changed. Functions that
    build models can stand for it and for the candidates. A run that diverges is a result, and after
    a ``KeyboardInterrupt`` the finished runs are returned.

    Args:
        model: A compiled Sequential or Functional model with ``BatchNormalization``. Its optimizer,
            schedule, loss and first metric are used. Without a metric, the score is the loss.
            Or a function that returns a new compiled model, of any kind.
        data: ``(x, y)``, ``(x, y, sample_weight)``, or batches that can be read again: a
            ``tf.data.Dataset``, a ``PyDataset`` or a ``DataLoader``.
        validation_data: Likewise. It is scored after each epoch, and chooses the rates.
        epochs: Of each run.
        batch_size: For arrays, 32 by default. Batches keep their own.
        candidates: For each name, arguments for `convert`, or a function that returns a new model.
            If that is not compiled, it is compiled as ``model`` is. The default is what `convert`
            makes with no arguments, as ``{"itn-cor-64": {}}``, and ``"ends"`` whitens only the
            first norm and the last. One that would replace no norm is refused. The model as given
            always runs, as ``"bn"``.
        rate_factors: What to multiply the learning rate, or its whole schedule, by. A single
            factor compares the norms at that rate, and tunes nothing.
        max_extra_rates: While a norm's best rate is its highest or lowest, it gets another, 3 times
            further out. This is the most that each norm gets.
        seeds: How often to repeat each run, with other batches and other dropout. Models that a
            function builds get other initial weights too.
        test_data: Scored at the end of each run, and used for no choice.
        mode: ``"max"`` if a higher score is better, or ``"min"``. By default Keras's metrics say
            which, and any other is taken to improve as the loss falls.
        recalibrate: Whether to score with recalibrated statistics, or with the moving ones as they
            are. Only the latter can tell apart two values of ``estimate`` or ``momentum``, so
            candidates that differ in nothing else need False.
        verbose: Whether to show progress.

    Returns:
        A `Comparison`, which prints as a table, shows in a notebook, plots and saves.

    How it runs:
        - A candidate that replaces trained norms is converted with ``data``, from a recalibrated
          copy, so that it starts from the same predictions. Otherwise it gets the default layer.
        - Each score is taken after `recalibrate` on 4,096 examples of ``data``, so it does not
          depend on how far the moving statistics lag. Frozen norms keep theirs, and so do norms
          of your own. Training goes on as if nothing had happened, and the time is not counted.
        - Every run has a new optimizer, at step 0. Callbacks are no part of a compiled model, so a
          schedule must be the optimizer's.
        - A seed fixes the batches and the dropout, for all norms and rates alike. A function is
          called several times, with Python's and NumPy's generators seeded.
        - A ``train_step`` of your own must apply ``self.optimizer`` and return a ``"loss"``.
        - A stream is recorded to a temporary file, once for each seed, so that all runs get the
          same shuffling and augmentation. If its epochs exceed 4 GiB, each run reads it anew, and a
          note says so. A generator is refused.
        - Each norm has one model that trains, so memory does not grow with the number of runs.
        - NaN or infinity in the data is refused at the start, unless the model and its loss cope.
        - A run ends when its loss or score is not finite. A rate at which any seed diverged is
          never the best.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(256, 4)).astype("float32")
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
        >>> model.compile(keras.optimizers.SGD(0.01), "mse")
        >>> pair = (x, 3 * x)
        >>> result = compare(model, pair, pair, epochs=2, rate_factors=[10], verbose=False)
        >>> result.best["bn"].learning_rate
        0.1
    """
    is_build = comparison.is_build(model, keras.Model)
    # A model that a function returns may not be built yet, but tells how to read the data.
    example: Any = built(model, comparison.BASELINE, 0) if is_build else model
    if not is_build or example.built:
        require_usable(example)
    CompileSettings(example)
    factors = comparison.checked_factors(rate_factors)
    epochs, seeds = check_count("epochs", epochs, 1), check_count("seeds", seeds, 1)
    max_extra_rates = check_count("max_extra_rates", max_extra_rates, 0)
    size = None if batch_size is None else check_count("batch_size", batch_size, 1)
    check_choice("mode", mode, ("auto", "max", "min"))
    training, validation = (
        Source("data", example, data, size),
        Source("validation_data", example, validation_data, size),
    )
    test = None if test_data is None else Source("test_data", example, test_data, size)
    if size and training.arrays is None:
        raise refuse("batch_size", size, "None, since `data` comes in batches of its own")
    chosen = comparison.checked_candidates(candidates, "layers", keras.Model)
    with ExitStack() as scopes:
        # Shuffled, so that the parts which a margin is found from are alike.
        held_out = validation.read(scopes, 1, 0), test.read(scopes, 1, 0) if test else None

        @cache  # A rate that is added later must get the same batches.
        def inputs(seed: int) -> Inputs:
            reading = training.read(scopes, epochs, seed)
            return Inputs(reading, inputs(0).sample if seed else reading.sample(example), *held_out)

        lineup = Lineup(model, chosen, inputs(0))
        contenders = _contenders(lineup, chosen, scopes, recalibrates=recalibrate)
        baseline = contenders[comparison.BASELINE]

        def train(trial: comparison.Trial, report: Callable[[comparison.Epoch], None]) -> None:
            for contender in contenders.values():  # What a function builds may share their weights.
                contender.reset()
            contenders[trial.name].train(inputs(trial.seed), trial, epochs, report)

        baseline.check_data(inputs(0))
        _warm_up(contenders, inputs(0))
        if recalibrate:
            _require_distinct(contenders, inputs(0))
        rises = baseline.rises if mode == "auto" else mode == "max"
        trials, planned = comparison.search(
            train,
            list(contenders),
            factors,
            seeds=seeds,
            max_extra_rates=max_extra_rates,
            metric=baseline.metric,
            rises=rises,
            verbose=verbose,
        )

    notes = [] if chosen.builds else adapter.advice_on_pixels(KerasAdapter(lineup.baseline))
    notes += [comparison.note_on_statistics(recalibrated=recalibrate)]
    notes += comparison.notes_on_starts(lineup.trained)
    if inputs(0).training.feed is None:
        notes.append(
            f"The epochs of `data` are more than the {MAX_RECORDED_BYTES >> 30} GiB that are "
            "recorded, so each run read them anew. Where it shuffles, their order differed."
        )
    steps = max(sum(epoch.steps for epoch in each.epochs) for each in trials)
    return comparison.conclude(
        trials,
        planned,
        model=example.name,
        metric=baseline.metric,
        rises=rises,
        rates={name: each.compiled.peak_rate(steps) for name, each in contenders.items()},
        max_extra_rates=max_extra_rates,
        notes=notes,
        calls=chosen.calls("bwkeras", lineup.trained),
    )


def _contenders(
    lineup: Lineup, candidates: comparison.Candidates, scopes: ExitStack, *, recalibrates: bool
) -> dict[str, Contender]:
    """When ``scopes`` closes, whatever they share with the user's own objects is as it was."""
    usual, contenders = CompileSettings(lineup.baseline), {}
    # The candidates come first, since `convert` gives the clearer reason if it must refuse.
    makers = {name: lineup.maker(name) for name in (*candidates.names, comparison.BASELINE)}
    models = {name: make(0) for name, make in makers.items()}
    for name in (comparison.BASELINE, *candidates.names):
        has_own = name in candidates.builds and models[name].compiled
        if name in candidates.builds and not (has_own or usual.suits_other_models()):
            raise ValueError(
                f"The function for {name!r} must compile its model, since the baseline's optimizer "
                "excludes variables of the baseline from weight decay"
            )
        compiled = CompileSettings(models[name]) if has_own else usual
        scopes.enter_context(compiled.lending_metrics())
        contenders[name] = Contender(makers[name], compiled, recalibrates=recalibrates)
        scopes.callback(contenders[name].reset)
    return contenders


def _warm_up(contenders: Mapping[str, Contender], inputs: Inputs) -> None:
    baseline = contenders[comparison.BASELINE]
    for name, contender in contenders.items():
        contender.warm_up(inputs)
        if contender.metric == "loss" and contender.compiled.loss() != baseline.compiled.loss():
            raise ValueError(
                f"{name!r} has another loss than the baseline, and no metric, so their scores "
                "cannot be compared. Compile both with the same first metric."
            )
        if contender.metric != (usual := baseline.metric):
            raise ValueError(
                f"{name!r} is scored by {contender.metric!r}, and the baseline by {usual!r}. "
                "Compile both with the same first metric, or leave the candidate uncompiled."
            )


def _require_distinct(contenders: Mapping[str, Contender], inputs: Inputs) -> None:
    def train_alike(*names: str) -> bool:
        ours, theirs = (contenders[name].weights_after_two_updates(inputs) for name in names)
        return [x.shape for x in ours] == [x.shape for x in theirs] and all(
            np.allclose(a, b, rtol=1e-4, atol=1e-6) for a, b in zip(ours, theirs, strict=True)
        )

    norms = {
        name: list(map(KerasNorm, recalibratable(contender.model).values()))
        for name, contender in contenders.items()
    }
    comparison.require_distinct(norms, train_alike)
