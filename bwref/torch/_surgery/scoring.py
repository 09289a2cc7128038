"""Scoring a module in training by the user's ``evaluate``, with recalibrated statistics."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bwref._arrays.torch_private import BatchNorm
from bwref._tools import comparison, pooling
from bwref.torch._base import WhiteningModule
from bwref.torch._surgery import norms, tree
from bwref.torch._surgery.adapter import TorchAdapter, at_inference, seeded
from bwref.torch._surgery.data import Arguments


class Score(NamedTuple):
    """A score, and the fields of `Trial` that tell of its sampling error."""

    value: float
    jackknife: tuple[float, ...] = ()
    standard_error: float = 0.0
    examples: int = 0


class Scorer:
    """``sample`` holds the batches of training inputs to recalibrate on."""

    def __init__(self, evaluate: Callable[[Any], Any], sample: Sequence[Arguments]) -> None:
        self._evaluate, self._sample = evaluate, sample

    def check(self, module: nn.Module, recalibrated: Mapping[str, Any]) -> None:
        """Find before any training what is wrong with the data or with ``evaluate``."""
        with seeded(0), at_inference(module):
            self.recalibrate(module, recalibrated)
            if not math.isfinite(self._score(module).value):
                raise ValueError(
                    "`evaluate` gives NaN or infinity before any training. Look for those in the "
                    "validation data."
                )

    def score(self, module: nn.Module, recalibrated: Mapping[str, Any]) -> Score:
        """The score after recalibrating these norms. Afterwards all is as it was."""
        # With one seed, a loader that shuffles gives every run the examples in the same order.
        with seeded(0), at_inference(module):
            try:
                self.recalibrate(module, recalibrated)
            except pooling.NotFiniteError:  # It passed `check`, so the weights are to blame.
                return Score(math.nan)
            return self._score(module)

    def recalibrate(self, module: nn.Module, chosen: Mapping[str, Any]) -> None:
        if not chosen:
            return
        adapter, like = TorchAdapter(module), tree.typical_tensor(module)
        batches = (batch.to(like) for batch in self._sample)
        for path, pooled in pooling.collect(adapter, chosen, batches).items():
            pooled.store(adapter.view(chosen[path]))

    def _score(self, module: nn.Module) -> Score:
        own = {x for x in module.modules() if isinstance(x, BatchNorm | WhiteningModule)}
        examples: Counter[nn.Module] = Counter()

        def count(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            if layer in own and inputs:
                examples[layer] += len(inputs[0])

        # A global hook, since one on the module would get into whatever `evaluate` saves of it.
        with register_module_forward_pre_hook(count):
            scores = _as_array(self._evaluate(module))
        if not (seen := min(examples.values(), default=0)):
            raise ValueError("`evaluate` must run the module that it is given, and did not")
        if not np.isfinite(scores).all():
            return Score(math.nan)
        mean = float(scores.mean())
        if len(scores) > 1:
            return Score(mean, jackknife=comparison.jackknife_of_mean(scores), examples=len(scores))
        return Score(mean, standard_error=comparison.guessed_error(mean, seen), examples=seen)


def _as_array(result: Any) -> Any:
    """One score for each example, or a single one for all."""
    values = norms.to_numpy(result) if torch.is_tensor(result) else result
    # Not a list or a tuple, which may be several metrics.
    if not isinstance(values, numbers.Real | np.ndarray) or not np.asarray(values).size:
        raise TypeError(
            "`evaluate` must return a number, or a tensor with a score for each example. "
            f"Received: {result!r:.80}"
        )
    values = np.atleast_1d(np.asarray(values, np.float64))
    return values.reshape(len(values), -1).mean(axis=1)
