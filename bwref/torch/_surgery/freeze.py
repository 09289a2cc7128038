"""An inference module that needs nothing but PyTorch."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bwref._arrays.checks import listing
from bwref.torch._family import PerExampleWhitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import checking, graph, norms, stock, tree
from bwref.torch._surgery.checking import Counterpart
from bwref.torch._surgery.data import Call, calls
from bwref.torch._surgery.watching import at_inference, watching

_MAX_GROWTH = 1.1
_EXAMPLES = 4


def freeze(module: nn.Module, *, data: Any = None, check: bool = True) -> Any:
    """A copy of a module in ``eval()``, with stock modules for each `BatchWhitening`.

    At inference, whitening is the affine map ``y = W G (x − mean) + bias``. That is merged into
    the convolution or ``Linear`` before it where this is exact: nothing lies between them, and
    nothing else in ``forward`` uses that layer. Any other becomes a pointwise layer. The copy loads
    where this package is not installed.

    Args:
        module: Any module that ``copy.deepcopy`` can copy. It is not changed.
        data: Inputs, as for `recalibrate`, of which one batch is run. It lets the check cover the
            whole module, and allows merging where ``torch.fx`` cannot follow all of ``forward``.
        check: Whether to run each replacement beside the original, and refuse one that differs.

    Raises:
        ValueError: If a module cannot be written with stock ones, or its copy differs from it.

    What is replaced:
        A merged module leaves an ``Identity``. A grouped convolution is not merged if its groups
        cut through the whitening's. A module that has never been called may get inputs of any rank,
        so it becomes a ``torch.fx.GraphModule`` around a ``Linear``. One that is given a mask, or
        has no running statistics, is refused.

    Limits:
        ``forward`` is read with ``torch.fx``. Where it branches on the input, tests its type or has
        optional arguments, pass ``data``. Merging then happens within the parts that can be read,
        if ``forward`` does not name the layers inside them. Nothing is merged into a layer that
        another public method of your class names, since that may call it alone.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), BatchWhitening(16), nn.ReLU())
        >>> [type(each).__name__ for each in freeze(model)]
        ['Conv2d', 'Identity', 'ReLU']
    """
    tree.require_module(module)
    if own := tree.find(module, PerExampleWhitening):
        raise ValueError(
            f"{listing(own)} whiten each example by a matrix of its own, which no stock module "
            "repeats. Use `torch.export` or `torch.onnx.export`, which need no `freeze`."
        )
    ours = tree.find(module, BatchWhitening)
    for path, norm in ours.items():
        _require_affine(path, norm)
    call = None if data is None else next(calls(module, data, _EXAMPLES))
    reading = graph.read(module)
    whole = bool(reading and reading.complete)
    parts = _parts(module, reading)
    sources = {norm: x for part in parts.values() for norm, x in part.sources.items()}
    masked = {norm for part in parts.values() for norm in part.masked}
    if call is not None:
        sources, given_mask = _observe(module, call, parts)
        masked |= given_mask
    elif not whole and sources:
        sources = {}
        warnings.warn(
            f"torch.fx cannot follow every path of {type(module).__name__}.forward, so nothing "
            "was merged into the layer before it. Pass `data` to merge within its parts.",
            stacklevel=2,
        )
    if paths := [path for path, norm in ours.items() if norm in masked]:
        raise ValueError(f"{listing(paths)} are given a mask, which no stock module takes")

    named = graph.named_by_other_methods(module)
    sources = {norm: layer for norm, layer in sources.items() if layer not in named}
    like = next((x for x in module.parameters() if x.is_floating_point()), None)
    replacements: dict[nn.Module, nn.Module] = {}
    counterparts = {}
    with torch.no_grad():
        for path, norm in ours.items():
            affine, source = stock.Affine(norm), sources.get(norm)
            [rank] = norm._ranks if len(norm._ranks) == 1 else [stock.RANKS.get(type(source))]
            if source is not None and stock.can_merge(source, affine, rank):
                replacements[source] = stock.merged(source, affine)
                replacements[norm], olds = nn.Identity(), [source, norm]
            else:
                own = next(x for x in (norm.weight, like, norm.running_mean) if x is not None)
                replacements[norm], olds = stock.pointwise(affine, rank, own), [norm]
            counterparts[replacements[norm]] = counterpart = Counterpart(path, norm, affine.gain())
            if check:
                checking.require_same(
                    nn.Sequential(*olds),
                    nn.Sequential(*map(replacements.get, olds)),
                    {replacements[norm]: counterpart},
                    _made_up(olds[0], rank, next(replacements[olds[0]].parameters())),
                )
    new = tree.rebuilt(module, replacements).eval()
    if check and reading and call is None and not graph.read(new):
        raise ValueError(
            f"The copy of the {type(module).__name__} fails, so its `forward` may read an "
            "attribute of a BatchWhitening, which stock modules lack. `data` shows the error."
        )
    if check and call is not None:
        checking.require_same(module, new, counterparts, call)
    _warn_of_growth(module, new, ours)
    return new


def _require_affine(path: str, norm: BatchWhitening) -> None:
    if norms.steps_after(norm) is None:
        problem = "a `forward` of its own"
    elif norm.running_mean is None:
        problem = "no running statistics, but goes by each batch's"
    elif norm.running_mean.is_meta:
        problem = "no values, being on the meta device"
    elif not (problem := tree.extras(norm) or ""):
        return
    raise ValueError(f"No stock module repeats {tree.label(path, norm)}: it has {problem}")


def _parts(module: nn.Module, reading: graph.Reading | None) -> dict[nn.Module, graph.Reading]:
    """The largest modules in ``module`` whose graph is known, less what their parents may use."""
    if reading and reading.complete:
        return {module: reading}
    parts = {module: reading._replace(sources={})} if reading else {}
    for child in module.children():
        if not tree.find(child, BatchWhitening):
            continue
        for part, own in _parts(child, graph.read(child)).items():
            safe = {
                k: v
                for k, v in own.sources.items()
                if not any(graph.may_reach(module, x) for x in (k, v))
            }
            parts[part] = own._replace(sources=safe)
    return parts


def _observe(
    module: nn.Module, call: Call, parts: Mapping[nn.Module, graph.Reading]
) -> tuple[dict[Any, Any], set[Any]]:
    """The sources that only their own part calls in a real run, and the norms given a mask."""
    owners = Counter(x for part in parts.values() for pair in part.sources.items() for x in pair)
    part_of = {x: part for part, it in parts.items() for pair in it.sources.items() for x in pair}
    running: Counter[Any] = Counter()
    inside: set[nn.Module] = set()
    outside, masked = {x for x, count in owners.items() if count > 1}, set()

    def enter(each: Any, /, *args: Any, **kwargs: Any) -> None:
        running[each] += 1
        if each in part_of:
            (inside if running[part_of[each]] else outside).add(each)
        if isinstance(each, BatchWhitening) and len(args) + len(kwargs) > 1:
            masked.add(each)

    watched = {*parts, *part_of, *tree.find(module, BatchWhitening).values()}
    with (
        at_inference(module),
        watching(watched, before=enter, after=lambda x, _: running.subtract([x])),
    ):
        call.of(module)
    pairs = [pair for part in parts.values() for pair in part.sources.items()]
    return dict(pair for pair in pairs if set(pair) <= inside - outside), masked


def _made_up(first: Any, rank: int | None, like: Tensor) -> Call:
    """A small input for a norm, or for the layer that it is merged into."""
    if isinstance(first, BatchWhitening):
        shape = [2] * (rank or max(first.axis + 2, -first.axis, 2))
        shape[first.axis] = first.num_features
    elif isinstance(first, nn.Linear):
        shape = [2] * ((rank or 2) - 1) + [first.in_features]
    else:
        padding = (0,) * 3 if isinstance(first.padding, str) else first.padding
        sizes = zip(first.kernel_size, first.dilation, padding, strict=False)
        shape = [2, first.in_channels, *(size * step + 2 * pad + 1 for size, step, pad in sizes)]
    return Call((torch.randn(shape, generator=torch.Generator(), device="cpu").to(like),), {})


def _warn_of_growth(module: nn.Module, frozen: nn.Module, ours: Mapping[str, Any]) -> None:
    """Compare with what the module would hold with batch norms, which have no matrices."""
    before, after = (sum(x.numel() for x in each.parameters()) for each in (module, frozen))
    before += 2 * sum(norm.num_features for norm in ours.values())
    if after > _MAX_GROWTH * before + 2**16:
        warnings.warn(
            f"The frozen module has {after:,} parameters, {after / before - 1:.0%} more than the "
            f"{before:,} that it would have with batch norms: whitening that is not merged into "
            "the layer before it keeps matrices of its own.",
            stacklevel=3,
        )
