"""`compare` for Keras models: checking the arguments, and joining the parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import keras

from bwkeras._comparison.compiling import CompileSettings
from bwkeras._comparison.contender import Contender, Inputs
from bwkeras._comparison.feeds import MAX_RECORDED_BYTES, Source
from bwkeras._inspect.layers import require_usable
from bwkeras._surgery import graph
from bwkeras._surgery.adapter import KerasAdapter
from bwkeras._surgery.convert import convert
from bwkeras._surgery.recalibrate import recalibrate_in_training
from bwref.internal import adapter, check_choice, check_count, comparison, refuse


def compare(
    model: keras.Model,
    data: Any,
    validation_data: Any,
    *,
    epochs: int,
    batch_size: int | None = None,
    candidates: Mapping[str, Mapping[str, Any]] | str | None = None,
    rate_factors: Iterable[float] = (1 / 3, 1, 3, 10),
    max_extra_rates: int = 4,
    seeds: int = 1,
    test_data: Any = None,
    mode: str = "auto",
    verbose: bool = True,
) -> comparison.Comparison:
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
        candidates: For each name, arguments for `convert`. The default is what `convert` makes
            with none, as ``{"itn-cor-64": {}}``, and ``"ends"`` whitens only the first norm and the
            last. One that would replace no norm is refused. The model as given always runs, as
            ``"bn"``.
        rate_factors: What to multiply the learning rate, or its whole schedule, by. A single
            factor compares the norms at that rate, and tunes nothing.
        max_extra_rates: While a norm's best rate is its highest or lowest, it gets another, 3 times
            further out. This is the most that each norm gets.
        seeds: How often to repeat each run, with other batches and other dropout.
        test_data: Scored at the end of each run, and used for no choice.
        mode: ``"max"`` if a higher score is better, or ``"min"``. By default Keras's metrics say
            which, and any other is taken to improve as the loss falls.
        verbose: Whether to show progress.

    Returns:
        A `Comparison`, which prints as a table, shows in a notebook, plots and saves.

    How it runs:
        - A candidate that replaces trained norms is converted with ``data``, from a recalibrated
          copy, so that it starts from the same predictions. Otherwise it gets the default layer.
        - Each score is taken after `recalibrate` on 4,096 examples of ``data``, so it does not
          depend on how far the moving statistics lag. Frozen norms keep theirs. Training goes on
          as if nothing had happened, and the time is not counted.
        - Every run has a new optimizer, at step 0. Callbacks are no part of a compiled model, so a
          schedule must be the optimizer's.
        - A seed fixes the batches and the dropout, for all norms and rates alike. It does not
          change the initial weights.
        - A stream is recorded to a temporary file, once for each seed, so that all runs get the
          same shuffling and augmentation. If its epochs exceed 4 GiB, each run reads it anew, and a
          note says so. A generator is refused.
        - Each norm has one copy of the model, so memory does not grow with the number of runs.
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
    require_usable(model)
    compiled, factors = CompileSettings(model), comparison.checked_factors(rate_factors)
    epochs, seeds = check_count("epochs", epochs, 1), check_count("seeds", seeds, 1)
    max_extra_rates = check_count("max_extra_rates", max_extra_rates, 0)
    size = None if batch_size is None else check_count("batch_size", batch_size, 1)
    check_choice("mode", mode, ("auto", "max", "min"))
    training, validation = (
        Source("data", model, data, size),
        Source("validation_data", model, validation_data, size),
    )
    test = None if test_data is None else Source("test_data", model, test_data, size)
    if size and training.arrays is None:
        raise refuse("batch_size", size, "None, since `data` comes in batches of its own")
    candidates = comparison.checked_candidates(candidates, "layers")
    with compiled.lending_metrics(), ExitStack() as files:
        # Shuffled, so that the parts which a margin is found from are alike.
        held_out = validation.read(files, 1, 0), test.read(files, 1, 0) if test else None

        @cache  # A rate that is added later must get the same batches.
        def inputs(seed: int) -> Inputs:
            reading = training.read(files, epochs, seed)
            return Inputs(reading, inputs(0).sample if seed else reading.sample(model), *held_out)

        trained = {
            name: {"data": inputs(0).sample, "batch_size": inputs(0).training.batch_size(), **each}
            for name, each in candidates.items()
            if comparison.trained_norms(KerasAdapter(model), each)
        }
        copies = _converted(model, candidates, trained, inputs(0).sample)
        copies = {comparison.BASELINE: graph.plain_copy(model), **copies}
        contenders = {name: Contender(copy, compiled) for name, copy in copies.items()}
        baseline = contenders[comparison.BASELINE]

        def train(trial: comparison.Trial, report: Callable[[comparison.Epoch], None]) -> None:
            contenders[trial.name].train(inputs(trial.seed), trial, epochs, report)

        baseline.check_data(inputs(0))
        for contender in contenders.values():
            contender.warm_up(inputs(0))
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

    notes = [*adapter.advice_on_pixels(KerasAdapter(model)), comparison.RECALIBRATED]
    notes += comparison.notes_on_starts(trained)
    if inputs(0).training.feed is None:
        notes.append(
            f"The epochs of `data` are more than the {MAX_RECORDED_BYTES >> 30} GiB that are "
            "recorded, so each run read them anew. Where it shuffles, their order differed."
        )
    rate = compiled.peak_rate(max(sum(epoch.steps for epoch in each.epochs) for each in trials))
    return comparison.conclude(
        trials,
        planned,
        model=model.name,
        metric=baseline.metric,
        rises=rises,
        rate=rate,
        max_extra_rates=max_extra_rates,
        notes=notes,
        calls={
            name: comparison.as_call("bwkeras", arguments, recalibrates=name in trained)
            for name, arguments in (candidates | trained).items()
        },
    )


def _converted(
    model: keras.Model,
    candidates: Mapping[str, Any],
    trained: Mapping[str, Any],
    sample: Sequence[Any],
) -> dict[str, keras.Model]:
    """Each candidate's model. ``trained`` has the arguments of those that keep the predictions."""
    if trained:  # Training goes by real statistics, and a coloring must match those.
        recalibrate_in_training(recalibrated := graph.plain_copy(model), sample)
    kinds, copies = list(map(type, graph.leaf_layers(model))), {}
    for name, arguments in candidates.items():
        source = recalibrated if name in trained else model
        copies[name] = convert(source, **{"verbose": False, **trained.get(name, arguments)})
        if list(map(type, graph.leaf_layers(copies[name]))) == kinds:
            raise comparison.nothing_to_compare(name, "layers")
    return copies
