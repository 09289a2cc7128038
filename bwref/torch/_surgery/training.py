"""Running the user's ``train`` and ``evaluate`` on a copy, while steps are counted and timed."""

import inspect
import math
import numbers
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from bwref._arrays.torch_private import BatchNorm
from bwref._tools import comparison, pooling
from bwref._tools.comparison import Epoch, Trial
from bwref.torch._base import WhiteningModule
from bwref.torch._surgery import norms, tree
from bwref.torch._surgery.adapter import TorchAdapter, at_inference, seeded
from bwref.torch._surgery.data import Arguments
from bwref.torch._surgery.recalibrate import running_norms


class Score(NamedTuple):
    """A score, and the fields of `Trial` that tell of its sampling error."""

    value: float
    jackknife: tuple[float, ...] = ()
    standard_error: float = 0.0
    examples: int = 0


class Scorer:
    """``sample`` holds the batches of training inputs to recalibrate on."""

    def __init__(
        self,
        evaluate: Callable[[Any], Any],
        sample: Sequence[Arguments],
        *,
        rises: bool,
        recalibrates: bool,
    ) -> None:
        self._evaluate, self._sample, self._rises = evaluate, sample, rises
        self._recalibrates = recalibrates
        self._unreached: set[str] = set()  # as in a head that only training runs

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
        """The score, after recalibrating these norms if it does. Afterwards all is as it was."""
        # With one seed, a loader that shuffles gives every run the examples in the same order.
        with seeded(0), at_inference(module):
            try:
                self.recalibrate(module, recalibrated if self._recalibrates else {})
            except pooling.NotFiniteError:  # It passed `check`, so the weights are to blame.
                return Score(math.nan)
            return self._score(module)

    def recalibrate(self, module: nn.Module, chosen: Mapping[str, Any]) -> None:
        if chosen.keys() <= self._unreached:
            return
        adapter, like = TorchAdapter(module), tree.typical_tensor(module)
        batches = (batch.to(like) for batch in self._sample)
        reached = pooling.collect(adapter, chosen, batches)
        self._unreached |= chosen.keys() - reached.keys()
        for path, pooled in reached.items():
            pooled.store(adapter.view(chosen[path]))

    def _score(self, module: nn.Module) -> Score:
        own = {x for x in module.modules() if isinstance(x, BatchNorm | WhiteningModule)}
        own = own or set(module.modules())
        examples: Counter[nn.Module] = Counter()

        def count(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            if layer in own and inputs and torch.is_tensor(inputs[0]) and inputs[0].ndim:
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
        error = comparison.guessed_error(mean, seen, rises=self._rises)
        return Score(mean, standard_error=error, examples=seen)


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


_WRONG_MODULE = (
    "`train` must train the module that it is given, in place, with an optimizer that it makes "
    "from that module's parameters."
)


def recalibratable(module: nn.Module) -> dict[str, Any]:
    found = running_norms(module)
    return {path: norm for path, norm in found.items() if not norms.has_own_forward(norm)}


class Training:
    """One run of ``train`` on a new copy of ``start``. ``original`` is the user's own module."""

    def __init__(self, original: nn.Module, start: nn.Module) -> None:
        self._start, self._copy = start, tree.rebuilt(start, {})
        self._original = set(original.parameters())
        self._steps: Counter[Optimizer] = Counter()
        self.rates: set[float] = set()
        """Every learning rate that an optimizer of the copy stepped with."""

    def run(
        self,
        train: Callable[[Any, float], Any],
        scorer: Scorer,
        trial: Trial,
        report: Callable[[Epoch], None],
    ) -> None:
        """``report`` each epoch, and fill in the trial's last fields."""
        with seeded(trial.seed), closing(self._epochs(train, trial.factor)) as epochs:
            for steps, seconds, is_finite in epochs:
                # An accuracy stays finite when the weights do not.
                score = (
                    scorer.score(self._copy, self.moved_norms()) if is_finite else Score(math.nan)
                )
                report(epoch := Epoch(steps, seconds, score.value))
                trial.jackknife, trial.standard_error = score.jackknife, score.standard_error
                trial.examples = score.examples
                if epoch.diverged:
                    break
        if not trial.epochs:
            raise ValueError(f"{_WRONG_MODULE} It left that module as it was.")

    def _epochs(
        self, train: Callable[[Any, float], Any], factor: float
    ) -> Generator[tuple[int, float, bool]]:
        """Each epoch's steps and seconds, and whether the weights are finite after it."""
        steps, lengths = 0, self._lengths()
        with closing(self._pauses(train, factor)) as pauses:
            while True:
                began = _now()
                with register_optimizer_step_pre_hook(self._before_step):
                    if not next(pauses, False):
                        return
                seconds, before = _now() - began, (steps, lengths)
                # Optimizers that share the parameters between them take one step together.
                steps, lengths = max(self._steps.values(), default=0), self._lengths()
                if (steps, lengths) != before:  # Or nothing has happened since the last `yield`.
                    yield steps - before[0] if steps else 1, seconds, math.isfinite(sum(lengths))

    def _pauses(self, train: Callable[[Any, float], Any], factor: float) -> Generator[bool]:
        """Runs ``train``, and stops at each of its yields and at its end."""
        try:
            if inspect.isgenerator(loop := train(self._copy, factor)):
                with closing(loop):
                    yield from (True for _ in loop)
        except Exception:  # Some losses raise on NaN. Then the run has diverged, which is a result.
            if math.isfinite(sum(self._lengths())):
                raise
        yield True

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer not in self._steps:
            held = {x for group in optimizer.param_groups for x in group["params"]}
            if held & self._original:
                raise ValueError(f"{_WRONG_MODULE} Its optimizer holds those of the original.")
            if held.isdisjoint(self._copy.parameters()):
                return
        self._steps[optimizer] += 1
        self.rates.update(float(x["lr"]) for x in optimizer.param_groups if x.get("lr"))

    def _lengths(self) -> list[float]:
        """Each parameter's Euclidean length, which shows whether it has changed or overflowed."""
        return [x.detach().abs().float().norm().item() for x in self._copy.parameters()]

    def moved_norms(self) -> dict[str, Any]:
        """The norms whose statistics training has moved. The others are frozen, by any means."""
        before = recalibratable(self._start)
        return {
            path: norm
            for path, norm in recalibratable(self._copy).items()
            if path not in before
            or not all(
                torch.equal(now, then.to(now))
                for now, then in zip(norm.buffers(), before[path].buffers(), strict=False)
            )
        }


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # The last steps may still be on their way.
    return time.perf_counter()
