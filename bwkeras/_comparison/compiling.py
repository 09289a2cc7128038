"""What a model was compiled with, given to its copies with a rate that can be scaled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from bwkeras._backends import keras_private
from bwkeras._inspect.layers import find, restoring, to_numpy

_Schedule = keras.optimizers.schedules.LearningRateSchedule


class _Scaled(_Schedule):  # type: ignore[misc, valid-type]
    """A schedule times a variable, so that another factor needs no new trace."""

    def __init__(self, schedule: Callable[[Any], Any]) -> None:
        self.schedule = schedule
        self.factor: Any = 1.0

    def __call__(self, step: Any) -> Any:
        return keras.ops.multiply(keras.ops.cast(self.schedule(step), "float32"), self.factor)


class CompileSettings:
    """The optimizer, the loss and the metrics of a compiled model."""

    def __init__(self, model: keras.Model) -> None:
        if not (model.compiled and model.optimizer):
            raise ValueError(
                f"The model {model.name!r} is not compiled. Its optimizer, loss and first metric "
                "are what is compared, so call `model.compile(...)` first."
            )
        self._model, self._arguments = model, keras_private.compile_arguments(model)
        self._given = model.optimizer
        self._optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        held = [x for x in vars(model).values() if isinstance(x, keras.Optimizer)]
        if hasattr(self._optimizer, "optimizers") or set(held) - {self._given, self._optimizer}:
            raise ValueError("The model has several optimizers, and only one rate can be tuned")
        self.steps_per_update: int = self._optimizer.gradient_accumulation_steps or 1
        rate = keras_private.learning_rate(self._optimizer)
        self._schedule = rate if isinstance(rate, _Schedule) else None
        if self._schedule is None and callable(rate):
            self._schedule = lambda _: rate()
        # The shortest decimal that is this float32: 0.001, as the user wrote it.
        self._rate = 0.0 if self._schedule else _decimal(rate)

    def compile(self, copy: keras.Model) -> Callable[[float], None]:
        """Compile ``copy``, or the model, with a new optimizer. Returns what scales its rate."""
        scaled = _Scaled(self._schedule) if self._schedule else None
        config = keras_private.config_without_rate(self._optimizer)
        optimizer = type(self._optimizer).from_config({**config, "learning_rate": scaled or 1.0})
        if scaled:
            scaled.factor = optimizer.add_variable((), "ones", "float32", name="rate_factor")
        keras_private.copy_decay_exclusions(self._optimizer, optimizer, _twins(self._model, copy))
        outer, given = optimizer, self._given
        if given is not self._optimizer:
            outer = type(given)(optimizer, given.initial_scale, given.dynamic_growth_steps)
        # The model itself has been through any `compile` of its own class, with other arguments.
        kind = keras.Model if copy is self._model else type(copy)
        kind.compile(copy, **{**self._arguments, "optimizer": outer, "auto_scale_loss": False})
        outer.build(copy.trainable_variables)

        def set_factor(factor: float) -> None:
            if scaled:
                scaled.factor.assign(factor)
            else:
                optimizer.learning_rate = factor * self._rate

        return set_factor

    def loss(self) -> Any:
        """The loss and its weights, in a form that is equal for models that are compiled alike."""

        def described(loss: Any) -> Any:
            if isinstance(loss, keras.Loss):
                return type(loss).__name__, repr({**loss.get_config(), "name": None})
            return getattr(loss, "__name__", loss)

        given = [self._arguments["loss"], self._arguments["loss_weights"]]
        return list(map(described, keras.tree.flatten(given)))

    def suits_other_models(self) -> bool:
        """Not if its optimizer knows some of this model's variables as excluded from decay."""
        return not keras_private.variables_without_decay(self._optimizer)

    def peak_rate(self, steps: int) -> float:
        """The rate, or a schedule's highest in so many steps, found on ever finer grids."""
        if not (schedule := self._schedule):
            return self._rate
        low, high, rates = 0, max(0, steps - 1), dict[int, float]()
        while True:
            grid = sorted({round(step) for step in np.linspace(low, high, 17).tolist()})
            for step in set(grid) - set(rates):
                rates[step] = _decimal(schedule(keras.ops.convert_to_tensor(step, "int32")))
            top = max(range(len(grid)), key=lambda index: rates[grid[index]])
            if len(grid) > high - low:
                return rates[grid[top]]
            low, high = grid[max(0, top - 1)], grid[min(top + 1, len(grid) - 1)]

    @contextmanager
    def lending_metrics(self) -> Iterator[None]:
        """The copies use the model's own metrics, since not every metric can be made again."""
        given = keras.tree.flatten([self._arguments[k] for k in ("metrics", "weighted_metrics")])
        metrics = [each for each in given if isinstance(each, keras.Metric)]
        with restoring(variable for metric in metrics for variable in metric.variables):
            try:
                yield
            finally:
                for metric in metrics:
                    metric.reset_state()


def _decimal(rate: Any) -> float:
    return float(str(np.float32(to_numpy(rate))))


def _twins(model: keras.Model, copy: keras.Model) -> list[tuple[Any, Any]]:
    """The weights that have one name, in layers with one path."""

    def by_place(owner: keras.Model) -> dict[tuple[str, str], Any]:
        # A layer comes before those inside it, so the innermost owner is kept.
        layers = find(owner, keras.Layer).items()
        places = {id(w): ((path, w.name), w) for path, layer in layers for w in layer.weights}
        return dict(places.values())

    old, new = by_place(model), by_place(copy)
    return [(old[place], new[place]) for place in old.keys() & new.keys()]
