"""Running the user's training loop on a copy, while its steps are counted and timed."""

import inspect
import math
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from bwref._tools.comparison import Epoch, Trial
from bwref.torch._surgery import norms, tree
from bwref.torch._surgery.adapter import seeded
from bwref.torch._surgery.recalibrate import running_norms
from bwref.torch._surgery.scoring import Score, Scorer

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
            or not torch.equal(norm.running_mean, before[path].running_mean.to(norm.running_mean))
        }


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # The last steps may still be on their way.
    return time.perf_counter()
