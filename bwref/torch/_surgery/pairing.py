"""Which BatchWhitening modules `freeze` may merge into the layer before them.

A convolution that may be merged with the `PatchWhitening` before it counts as a norm here.

Merging changes what that layer gives, so nothing else may use it. Two rules make sure of that:

1. A trace must show that the layer feeds only the norm, and must cover all the code of the module
   that holds the two. Other paths through ``forward``, and other methods, are not covered.
2. A real run confirms it, since a trace takes the wrong branch where code tests for a tensor.
"""

import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from bwref._arrays.checks import listing
from bwref.torch._fitted import PatchWhitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import graph, stock, tree
from bwref.torch._surgery.adapter import at_inference, hooked
from bwref.torch._surgery.data import Arguments

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_USUAL_SIDES = (32, 28, 224)
"""The sizes of images that are tried when there is no data."""


class Pairing:
    """What a module's traces, and a run on ``batch`` if there is one, say of its norms.

    Attributes:
        sources: For each norm that may be merged, the layer before it.
        masked: The modules that are given a mask.
        batch: The one that confirmed the sources, which may be made up.

    If ``trusting``, code that no trace has covered is taken to call no such layer alone.
    """

    def __init__(self, module: nn.Module, batch: Arguments | None, trusting: bool = False) -> None:
        self._module, self.batch = module, batch
        self.sources: dict[nn.Module, nn.Module] = {}
        self.masked: set[nn.Module] = set()
        self._unread: set[nn.Module] = set()  # the modules with code that no trace has covered
        self._shared: set[nn.Module] = set()  # between parts that are traced apart
        self.is_traceable = self._read(module)

        exposed = self._shared.union(*map(_own_layers, () if trusting else self._unread))
        self._withheld = [x for x in self.sources if exposed & {x, self.sources[x]}]
        self.sources = {k: v for k, v in self.sources.items() if k not in self._withheld}
        self._is_stock = all(map(_has_stock_forward, module.modules()))
        has_one_path = self.is_traceable and _has_one_path(module)
        self._needs_data = bool(self.sources) and batch is None and not has_one_path
        if batch is not None:
            self._confirm(batch)
        elif self._needs_data:
            self.sources = {}
        elif self.sources and not self._is_stock:
            self._confirm_on_made_up_input()

    def why_unpaired(self, norm: BatchWhitening) -> str:
        """Why a norm has no source, as a sentence."""
        if norm in self._withheld:
            return (
                "The class that holds it has other methods, or other paths through `forward`, "
                "which might call the layer before it alone. If none does, pass `check=False`."
            )
        if self._needs_data:
            return "torch.fx cannot follow every path of `forward`, so pass `data`."
        return "No layer was found whose output goes straight to it, and nowhere else."

    def warn_of_unmerged(self) -> None:
        if self._needs_data:
            warnings.warn(
                f"torch.fx cannot follow every path of {type(self._module).__name__}.forward, so "
                "nothing was merged into the layer before it. Pass `data` to merge within its "
                "parts.",
                stacklevel=3,
            )
        elif paths := [path for path, x in self._module.named_modules() if x in self._withheld]:
            warnings.warn(
                f"{listing(paths)} were not merged: the class that holds them has other methods, "
                "or other paths through `forward`, which might call the layer before them alone. "
                "If none does, freeze the part that holds both.",
                stacklevel=3,
            )

    def warn_of_unchecked(self, merged: set[nn.Module]) -> None:
        """Say which code could use one of the ``merged`` layers without our knowledge."""
        if merged and self.batch is None and not self._is_stock:
            warnings.warn(
                f"The copy of the {type(self._module).__name__} was not checked as a whole, since "
                "it takes no made-up input. Pass `data`, or `check=False`.",
                stacklevel=3,
            )
        if classes := {type(x).__name__ for x in self._unread if merged & set(x.modules())}:
            warnings.warn(
                f"Layers were merged inside the parts of {listing(sorted(classes))}, whose other "
                "methods and paths through `forward` were not checked. These may call a part, but "
                "not a merged layer alone. If they do not, `check=False` turns this warning off.",
                stacklevel=3,
            )

    def _read(self, module: nn.Module) -> bool:
        """Trace ``module``, or else its parts. Returns whether it could be traced itself."""
        traced = graph.trace(module)
        if traced:
            self.masked |= graph.given_a_mask(traced)
        if traced and _has_one_path(module):
            self.sources |= graph.sources(traced)
            self._unread.update(
                each
                for each in module.modules()
                if any(
                    (each, name) not in traced.used_methods for name in graph.public_methods(each)
                )
            )
            return True
        if not _has_stock_forward(module) or graph.public_methods(module):
            self._unread.add(module)
        holders = Counter(x for child in module.children() for x in child.modules())
        self._shared.update(x for x, count in holders.items() if count > 1)
        for child in module.children():
            if tree.find(child, (BatchWhitening, PatchWhitening)):
                self._read(child)
        return traced is not None

    def _confirm(self, batch: Arguments) -> None:
        """Keep the pairs in which, in a real run, the norm gets just what the layer has given."""
        inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        outputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        norms = {*tree.find(self._module, BatchWhitening).values(), *self.sources}

        def note_input(norm: nn.Module, input: Tensor, *mask: Any, **named_mask: Any) -> None:
            inputs[norm].append(input)
            if mask or named_mask:
                self.masked.add(norm)

        with (
            at_inference(self._module),
            hooked(norms, before=note_input),
            hooked(self.sources.values(), after=lambda layer, _, y: outputs[layer].append(y)),
        ):
            batch.pass_to(self._module)
        self.batch = batch
        self.sources = {
            norm: layer
            for norm, layer in self.sources.items()
            if inputs[norm] and list(map(id, inputs[norm])) == list(map(id, outputs[layer]))
        }

    def _confirm_on_made_up_input(self) -> None:
        """Try inputs that suit the module's first layer, until it takes one."""
        kinds = (*stock.MERGEABLE, PatchWhitening)
        first = next((x for x in self._module.modules() if type(x) in kinds), None)
        like = tree.typical_tensor(self._module) if type(first) is PatchWhitening else None
        # A volume of the largest size would take gigabytes.
        sides = _USUAL_SIDES[:-1] if stock.RANKS.get(type(first)) == 5 else _USUAL_SIDES
        for side in sides:
            with suppress(Exception):  # A user's code may raise anything at the wrong input.
                return self._confirm(stock.made_up_input(first, side=side, like=like))


def _has_one_path(module: nn.Module) -> bool:
    """Whether ``forward`` has no optional argument, which could choose another path."""
    parameters = inspect.signature(module.forward).parameters.values()
    variadic = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters)
    return not variadic and all(x.default is x.empty for x in parameters)


def _has_stock_forward(module: nn.Module) -> bool:
    home = getattr(module.forward, "__module__", None) or ""
    return home.startswith(("torch.", "bwref."))


def _own_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and what it can index in those that are containers."""
    for child in module.children():
        yield child
        if isinstance(child, _CONTAINERS):
            yield from _own_layers(child)
