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
    """``metric`` names its score, and ``rises`` says whether higher is better, if that is known.

    ``made_with(seed)`` gives the model to start from. The first seed's is the one that trains.
    """

    def __init__(
        self,
        made_with: Callable[[int], keras.Model],
        compiled: CompileSettings,
        *,
        recalibrates: bool,
    ) -> None:
        self.model, self.compiled = made_with(0), compiled
        self._set_factor = compiled.compile(self.model)
        self._made_with, self._recalibrates = made_with, recalibrates
        self._start = _values([*self.model.variables, *self.model.optimizer.variables])
        self.metric = "loss"
        self.rises: bool | None = False

    def check_data(self, inputs: Inputs) -> None:
        """Refuse NaN and infinity in the data, unless the model and its loss cope with them."""
        model = self.model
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
        model = self.model
        self._restart(factor=0, seed=0)
        before = _values(model.optimizer.variables)
        with backend.seeded(0):
            history = self._step(inputs)
            for data in filter(None, (inputs.validation, inputs.test)):
                model.evaluate(data.for_keras, steps=1, verbose=0)
            model.reset_metrics()
            logs = model.test_on_batch(*next(inputs.validation.batches().batches), return_dict=True)
        if first := keras_private.first_metric(model):
            name, rises = first
            # With several outputs, the name of one comes first.
            if keys := [key for key in logs if key == name or key.endswith(f"_{name}")]:
                self.metric, self.rises = name if name in keys else keys[0], rises
        has_stepped = any(np.any(to_numpy(variable) != value) for variable, value in before)
        self._require_usual_steps(history, logs, has_stepped=has_stepped)
        if self._recalibrates:
            recalibrate_in_training(model, inputs.sample)

    def _require_usual_steps(self, history: Any, logs: Any, *, has_stepped: bool) -> None:
        """A `train_step` or a `test_step` of the user's own may bypass what is measured."""
        model, tracked = self.model, self.model.get_metrics_result()
        if not has_stepped:
            problem = "`train_step` must apply `self.optimizer`, whose rate is tuned"
        elif "loss" not in history or "loss" not in logs:
            problem = "`train_step` and `test_step` must return a 'loss'"
        elif not np.allclose(
            number(tracked.get(self.metric, math.inf)), number(logs[self.metric]), equal_nan=True
        ):
            problem = f"`test_step` must keep {self.metric!r} in one of `self.metrics`"
        else:
            return
        raise ValueError(f"The model {model.name!r} cannot be compared: its {problem}.")

    def weights_after_two_updates(self, inputs: Inputs) -> list[Any]:
        self._restart(factor=1, seed=0)
        with backend.seeded(0):
            for _ in range(2 * self.compiled.steps_per_update):
                self._step(inputs)
        return [value for _, value in _values(self.model.trainable_variables)]

    def _step(self, inputs: Inputs) -> Any:
        data = inputs.training.for_keras
        return self.model.fit(data, steps_per_epoch=1, shuffle=False, verbose=0).history

    def train(
        self,
        inputs: Inputs,
        trial: comparison.Trial,
        epochs: int,
        report: Callable[[comparison.Epoch], None],
    ) -> None:
        """Train from the start, ``report`` each epoch, and fill in the trial's last fields."""
        model = self.model

        def end_epoch(index: int, steps: int, seconds: float, logs: Any) -> None:
            if last := index + 1 == epochs:
                # With `use_ema`, the weights that `fit` leaves are their moving averages.
                model.optimizer.finalize_variable_values(model.trainable_weights)
            loss = number(logs["loss"])
            # Training goes on from its own statistics, which `renorm` reads.
            with restoring(model.non_trainable_weights):
                score = self._validate(inputs) if math.isfinite(loss) else math.nan
                training_score = number(logs.get(self.metric, score))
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

    def reset(self) -> None:
        """Give every variable its first value again."""
        for variable, value in self._start:
            variable.assign(value.copy())  # JAX may use the array's memory and then overwrite it.

    def _restart(self, factor: float, seed: int) -> None:
        self.reset()  # With the first seed, or with one set of weights, the source is this model.
        source = self._made_with(seed)
        if [x.shape for x in source.variables] != [x.shape for x in self.model.variables]:
            raise ValueError(f"The function that builds {source.name!r} gave two different models")
        for variable, (_, value) in zip(
            self.model.variables, _values(source.variables), strict=True
        ):
            is_seed = variable.name == "seed_generator_state"
            variable.assign(value ^ np.array([seed, 0], value.dtype) if is_seed else value)
        self._set_factor(factor)

    def _validate(self, inputs: Inputs) -> float:
        try:
            if self._recalibrates:
                recalibrate_in_training(self.model, inputs.sample)
        except ValueError:  # It worked in `warm_up`, so the activations have overflowed.
            return math.nan
        return self._score(inputs.validation)

    def _score(self, data: Reading) -> float:
        logs = self.model.evaluate(data.for_keras, verbose=0, return_dict=True)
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


def _values(variables: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(variable, np.array(to_numpy(variable))) for variable in variables]


def _float64(variable: Any) -> Any:
    return to_numpy(variable).astype(np.float64)
