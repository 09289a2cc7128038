"""The models that are compared: copies and conversions of one model, or what functions build."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from bwkeras._backends import backend
from bwkeras._comparison.contender import Inputs
from bwkeras._surgery import graph
from bwkeras._surgery.adapter import KerasAdapter
from bwkeras._surgery.convert import convert
from bwkeras._surgery.recalibrate import recalibrate_in_training
from bwref.internal import adapter, comparison


def built(build: comparison.Build, name: str, seed: int, batch: Any = None) -> keras.Model:
    """A function's model, with the initial weights of ``seed``. It is called on any ``batch``."""
    with adapter.seeded(seed), backend.seeded(seed):
        model = comparison.built(build, name, keras.Model)
        if batch is not None and not model.built:
            model(batch, training=False)
    return model


class Lineup:
    """For each name and seed, a model that is not the user's own.

    Attributes:
        baseline: The model that was given, or the first that the baseline's function built.
        trained: The arguments of the conversions that keep a trained baseline's predictions.
    """

    def __init__(self, model: Any, candidates: comparison.Candidates, inputs: Inputs) -> None:
        self._conversions, self._builds = candidates.conversions, dict(candidates.builds)
        if comparison.is_build(model, keras.Model):
            self._builds[comparison.BASELINE] = model
        self._sample, self._batch = inputs.sample, next(inputs.training.batches().batches)[0]
        # Only the first seed's models and the latest are kept, so that memory does not grow.
        self._kept: dict[tuple[str, int], keras.Model] = {}
        is_built = comparison.BASELINE in self._builds
        self.baseline = self._made(comparison.BASELINE, 0) if is_built else model
        self.trained = {
            name: {"data": inputs.sample, "batch_size": inputs.training.batch_size(), **arguments}
            for name, arguments in self._conversions.items()
            if comparison.trained_norms(KerasAdapter(self.baseline), arguments)
        }

    def maker(self, name: str) -> Callable[[int], keras.Model]:
        """A function from the seed to the model. Asked twice for a seed, it gives the same one."""
        if name in self._builds and self._build(name, 0) is self._made(name, 0):
            raise ValueError(f"The function for {name!r} must build a new model on every call")
        return partial(self._made, name)

    def _made(self, name: str, seed: int) -> keras.Model:
        if not self._builds.keys() & {name, comparison.BASELINE}:
            seed = 0  # A model that was given has only its present weights.
        if (name, seed) not in self._kept:
            self._kept = {key: x for key, x in self._kept.items() if key[1] in (0, seed)}
            self._kept[name, seed] = self._new(name, seed)
        return self._kept[name, seed]

    def _new(self, name: str, seed: int) -> keras.Model:
        if name in self._builds:
            return self._build(name, seed)
        if name == comparison.BASELINE:
            try:
                return graph.plain_copy(self.baseline)
            except ValueError as error:
                reason = str(error).rstrip(".")
                raise ValueError(f"{reason}. Give `compare` a function that builds it.") from error
        source = self._build(comparison.BASELINE, seed) if seed else self.baseline
        kinds = list(map(type, graph.leaf_layers(source)))
        if name in self.trained:  # Training goes by real statistics, and a coloring must match.
            recalibrate_in_training(source := graph.plain_copy(source), self._sample)
        copy = convert(source, **{"verbose": False, **(self._conversions | self.trained)[name]})
        if list(map(type, graph.leaf_layers(copy))) == kinds:
            raise comparison.nothing_to_compare(name, "layers")
        return copy

    def _build(self, name: str, seed: int) -> keras.Model:
        return built(self._builds[name], name, seed, self._batch)
