"""One norm's copy of the model, which is traced once and then trained and scored many times."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from bwkeras._backends import backend, keras_private
from bwkeras._comparison.compiling import CompileSettings
from bwkeras._comparison.feeds import Reading
from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import restoring, to_numpy
from bwkeras._surgery.recalibrate import recalibrate_in_training
from bwref.internal import comparison


class Inputs(NamedTuple):
    """The data of the runs with one seed."""

    training: Reading
    sample: Sequence[Any]  # batches of training inputs, to recalibrate on
    validation: Reading
    test: Reading | None


class Contender:
    """``metric`` names its score, and ``rises`` says whether higher is better, if that is known."""

    def __init__(self, model: keras.Model, compiled: CompileSettings) -> None:
        self._model, self._set_factor = model, compiled.compile(model)
        variables = [*model.variables, *model.optimizer.variables]
        self._start = [(variable, np.array(to_numpy(variable))) for variable in variables]
        self.metric = "loss"
        self.rises: bool | None = False

    def check_data(self, inputs: Inputs) -> None:
        """Refuse NaN and infinity in the data, unless the model and its loss cope with them."""
        model = self._model
        for data in filter(None, (inputs.validation, inputs.test, inputs.training)):
            step = model.train_on_batch if data is inputs.training else model.test_on_batch
            for part, batch in data.non_finite_batches():
                self._restart(factor=0, seed=0)
                model.reset_metrics()
                with backend.seeded(0):
                    loss = step(*batch, return_dict=True)["loss"]
                if not all(np.isfinite(each).all() for each in (loss, *model.get_weights())):
                    raise ValueError(
                        f"`{data.name}` has NaN or infinity in its {part}, which the model cannot "
                        "take. Drop those examples, or fill in the values."
                    )

    def warm_up(self, inputs: Inputs) -> None:
        """Take one step, which traces it, finds what does not fit, and names the first metric."""
        model = self._model
        self._restart(factor=0, seed=0)
        with backend.seeded(0):
            history = model.fit(
                inputs.training.for_keras, steps_per_epoch=1, shuffle=False, verbose=0
            )
            for data in filter(None, (inputs.validation, inputs.test)):
                model.evaluate(data.for_keras, steps=1, verbose=0)
        recalibrate_in_training(model, inputs.sample)
        if first := keras_private.first_metric(model):
            name, rises = first
            # With several outputs, the name of one comes first.
            keys = [key for key in history.history if key == name or key.endswith(f"_{name}")]
            if keys:
                self.metric, self.rises = name if name in keys else keys[0], rises

    def train(
        self,
        inputs: Inputs,
        trial: comparison.Trial,
        epochs: int,
        report: Callable[[comparison.Epoch], None],
    ) -> None:
        """Train from the start, ``report`` each epoch, and fill in the trial's last fields."""
        model = self._model

        def end_epoch(index: int, steps: int, seconds: float, logs: Any) -> None:
            if last := index + 1 == epochs:
                # With `use_ema`, the weights that `fit` leaves are their moving averages.
                model.optimizer.finalize_variable_values(model.trainable_weights)
            loss, training_score = (number(logs[key]) for key in ("loss", self.metric))
            # Training goes on from its own statistics, which `renorm` reads.
            with restoring(model.non_trainable_weights):
                score = self._validate(inputs) if math.isfinite(loss) else math.nan
                report(epoch := comparison.Epoch(steps, seconds, score, loss, training_score))
                model.stop_training = epoch.diverged
                if last and not epoch.diverged:
                    trial.test_score = self._score(inputs.test) if inputs.test else None
                    trial.jackknife, trial.examples = jackknife(
                        model, self.metric, *inputs.validation.batches()
                    )

        self._restart(trial.factor, trial.seed)
        callbacks = [_Clock(inputs.training, end_epoch)]
        with backend.seeded(trial.seed):
            data = inputs.training.for_keras
            model.fit(data, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=0)

    def _restart(self, factor: float, seed: int) -> None:
        for variable, value in self._start:
            is_seed = variable.name == "seed_generator_state"
            # A copy, since JAX may use the array's memory and then overwrite it.
            variable.assign(value ^ np.array([seed, 0], value.dtype) if is_seed else value.copy())
        self._set_factor(factor)

    def _validate(self, inputs: Inputs) -> float:
        try:
            recalibrate_in_training(self._model, inputs.sample)
        except ValueError:  # It worked in `warm_up`, so the activations have overflowed.
            return math.nan
        return self._score(inputs.validation)

    def _score(self, data: Reading) -> float:
        logs = self._model.evaluate(data.for_keras, verbose=0, return_dict=True)
        # A metric such as accuracy stays finite when the outputs do not.
        return number(logs[self.metric]) if math.isfinite(logs["loss"]) else math.nan


class _Clock(keras.callbacks.Callback):
    """Times each epoch's training, and then calls ``end_epoch(index, steps, seconds, logs)``."""

    def __init__(self, data: Reading, end_epoch: Callable[[int, int, float, Any], None]) -> None:
        super().__init__()
        self._feed, self._end_epoch, self._steps, self._start = data.feed, end_epoch, 0, 0.0
        if self._feed is None:  # Any hook on batches makes each step wait for the device.
            self.on_train_batch_end = self._count

    def _count(self, batch: int, logs: Any = None) -> None:
        self._steps = batch + 1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._feed is not None:
            self._feed.epoch, self._steps = epoch, len(self._feed)
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        to_numpy(self.model.optimizer.iterations)  # The last steps may still be on their way.
        self._end_epoch(epoch, self._steps, time.perf_counter() - self._start, logs)


def jackknife(
    model: keras.Model, metric: str, batches: Iterable[Any], length: int | None
) -> tuple[tuple[float, ...], int]:
    """The score on the batches without each part of their examples in turn, and their number.

    A Keras metric keeps sums over the examples, as it must to work on several devices. So one pass
    is enough: the sums without a part are the sums of all the others.
    """
    parts: dict[int, list[Any]] = {}
    cuts = math.ceil(comparison.PARTS / (length or comparison.PARTS))
    pieces = (piece for batch in batches for piece in _pieces(batch, cuts))
    examples = 0.0
    for index, (piece, weight) in enumerate(pieces):
        examples += weight * model_data.examples_in(piece)
        model.reset_metrics()
        model.test_on_batch(*piece)
        variables = model.metrics_variables
        sums = parts.setdefault(index % comparison.PARTS, [0.0] * len(variables))
        sums[:] = (old + weight * _float64(new) for old, new in zip(sums, variables, strict=True))

    totals, scores = [sum(each) for each in zip(*parts.values(), strict=True)], []
    for part in parts.values():
        for variable, total, own in zip(variables, totals, part, strict=True):
            variable.assign(np.asarray(total - own).astype(variable.dtype))
        scores.append(number(model.get_metrics_result()[metric]))
    return tuple(scores), round(examples)


def _pieces(batch: Any, cuts: int) -> Iterator[tuple[Any, float]]:
    """A batch in pieces, each with the weight that its sums count by.

    A piece repeats its examples to fill the batch, since another shape would need another trace,
    and some models take only one.
    """
    if cuts == 1 or not all(isinstance(leaf, np.ndarray) for leaf in model_data.leaves(batch)):
        yield batch, 1.0
        return
    size = model_data.count(batch)
    for first in range(min(cuts, size)):
        rows = np.arange(first, size, cuts)
        yield model_data.take(batch, np.resize(rows, size)), len(rows) / size


def number(value: Any) -> float:
    """A metric with one value for each class counts by their mean."""
    return float(np.mean(to_numpy(value)))


def _float64(variable: Any) -> Any:
    return to_numpy(variable).astype(np.float64)
