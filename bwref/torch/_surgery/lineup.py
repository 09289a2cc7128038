"""The modules that are compared: copies and conversions of one, or what functions build."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from bwref._arrays import torch_private
from bwref._tools import comparison, pooling
from bwref._tools.comparison import BASELINE
from bwref.torch._surgery import tree
from bwref.torch._surgery.adapter import TorchAdapter, seeded
from bwref.torch._surgery.convert import convert
from bwref.torch._surgery.data import batches, first_batches
from bwref.torch._surgery.training import Scorer, recalibratable


class Lineup:
    """For each name and seed, the module that every run trains a copy of.

    Attributes:
        baseline: The module that was given, or the first that the baseline's function built.
        sample: Batches of ``data``, to recalibrate on.
        trained: The arguments of the conversions that keep a trained baseline's predictions.
    """

    def __init__(self, module: Any, candidates: comparison.Candidates, data: Any) -> None:
        self._given, self._candidates = module, candidates
        self._varies = comparison.is_build(module, nn.Module) or bool(candidates.builds)
        self.baseline = self._baseline(0)
        with seeded(0):
            self.sample = first_batches(self.baseline, data, comparison.SAMPLE_SIZE)
            self.trained = _with_data(self.baseline, candidates.conversions, self.sample)
            self._matching: tuple[Collection[str], Scorer] | None = None
            self._seed, self._starts = 0, self._made(0, [BASELINE, *candidates.names])

    def starts(self, seed: int) -> dict[str, nn.Module]:
        """The baseline comes first. A module that was given has only its present weights."""
        if self._varies and seed != self._seed:
            self._seed = seed
            self._make_again(list(self._starts))
        return self._starts

    def match_statistics(self, moved: Collection[str], scorer: Scorer) -> None:
        """Have the colorings match the real statistics of the norms that training has ``moved``.

        Only the first call counts.
        """
        if self.trained and not self._matching:
            self._matching = (set(moved), scorer)
            self._make_again(list(self.trained))

    def _make_again(self, names: Sequence[str]) -> None:
        with seeded(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The first conversions gave them all.
            self._starts |= self._made(self._seed, names)

    def require_distinct(self) -> None:
        starts = self.starts(0)

        @torch.no_grad()
        def in_training(name: str) -> list[Any]:
            """The parameters, and the outputs for one batch."""
            module = tree.rebuilt(starts[name], {}).train()
            with seeded(0):
                outputs = self.sample[0].to(tree.typical_tensor(module)).pass_to(module)
            leaves = torch_private.tree_leaves(outputs)
            return [*module.parameters(), *filter(torch.is_tensor, leaves)]

        def train_alike(*names: str) -> bool:
            ours, theirs = map(in_training, names)
            return [x.shape for x in ours] == [x.shape for x in theirs] and all(
                torch.allclose(a, b, rtol=1e-4, atol=1e-5)
                for a, b in zip(ours, theirs, strict=True)
            )

        norms = {
            name: list(map(TorchAdapter(start).view, recalibratable(start).values()))
            for name, start in starts.items()
        }
        comparison.require_distinct(norms, train_alike)

    def _baseline(self, seed: int) -> nn.Module:
        is_build = comparison.is_build(self._given, nn.Module)
        return _built(self._given, BASELINE, seed) if is_build else self._given

    def _made(self, seed: int, names: Sequence[str]) -> dict[str, nn.Module]:
        module = recalibrated = self._baseline(seed) if seed else self.baseline
        if self._matching:
            (paths, scorer), recalibrated = self._matching, tree.rebuilt(module, {})
            norms = recalibratable(recalibrated)
            scorer.recalibrate(
                recalibrated, {path: x for path, x in norms.items() if path in paths}
            )
        made = {}
        for name in names:
            if name == BASELINE:
                made[name] = tree.rebuilt(module, {})
            elif build := self._candidates.builds.get(name):
                made[name] = _built(build, name, seed)
            elif name in self.trained:
                made[name] = _converted(recalibrated, name, self.trained[name])
            else:
                made[name] = _converted(module, name, self._candidates.conversions[name])
        return made


def _built(build: comparison.Build, name: str, seed: int) -> Any:
    with seeded(seed):
        module = comparison.built(build, name, nn.Module)
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError(f"The function for {name!r} must call its module once: it has lazy parts")
    return module


def _converted(module: nn.Module, name: str, arguments: Mapping[str, Any]) -> Any:
    copy = convert(module, **arguments)
    if len(TorchAdapter(copy).batch_norms()) == len(TorchAdapter(module).batch_norms()):
        raise comparison.nothing_to_compare(name, TorchAdapter.selector)
    return copy


def _with_data(
    module: nn.Module, candidates: Mapping[str, Any], sample: Sequence[Any]
) -> dict[str, Any]:
    """The arguments for each candidate that must keep a trained module's predictions."""
    adapter, found = TorchAdapter(module), {}
    for name, arguments in candidates.items():
        if norms := comparison.trained_norms(adapter, arguments):
            found[name] = {"data": sample, **arguments}
            # A head that runs only in training cannot be matched to data, and keeps its norms.
            tracking = {path: x for path, x in norms.items() if x.running_mean is not None}
            reached = pooling.collect(adapter, tracking, batches(module, sample))
            if unreached := tracking.keys() - reached.keys():
                found[name]["names"] = [path for path in norms if path not in unreached]
    return found
