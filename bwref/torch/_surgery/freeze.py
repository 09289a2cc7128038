"""An inference module that needs nothing but PyTorch."""

from typing import Any

from torch import nn

from bwref._arrays.checks import check_choice, listing
from bwref._tools.affine import Affine, warn_of_growth
from bwref._tools.checking import EXAMPLES, Counterpart
from bwref.torch._family import PerExampleWhitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import graph, norms, restoring, stock, tree
from bwref.torch._surgery.adapter import TorchReference
from bwref.torch._surgery.data import batches
from bwref.torch._surgery.pairing import Pairing


def freeze(
    module: nn.Module, *, to: str | None = None, data: Any = None, check: bool = True
) -> Any:
    """A copy of a module in ``eval()``, with stock modules for each `BatchWhitening`.

    At inference, whitening is the affine map ``y = W G (x − mean) + bias``. That is merged into
    the convolution or ``Linear`` before it where this is exact: nothing lies between them, and
    nothing else in ``forward`` uses that layer. Any other becomes a pointwise layer. The copy loads
    where this package is not installed.

    Args:
        module: Any module that ``copy.deepcopy`` can copy. It is not changed.
        to: ``"batch_norm"`` gives the architecture that the module had before `convert`.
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

    Back to batch norm:
        With ``to="batch_norm"``, the layer before takes on the mixing of the features, and a batch
        norm does the rest. That is the one that `convert` replaced, with its class and settings, so
        the original class loads the ``state_dict`` strictly and predicts the same. A module that
        was built by hand becomes a stock batch norm with the same arguments. A module that cannot
        be merged is refused by name, and so is one with tied parameters. The new running variances
        are estimates, which matters only in further training.

    Limits:
        ``forward`` is read with ``torch.fx``, and what is merged is confirmed by a run on ``data``
        or on a made-up input. A warning says if none fits. Where ``forward`` branches on the input,
        tests its type or has optional arguments, pass ``data``. Merging then happens within the
        parts that can be read.

        A path that was not read, or a public method that ``forward`` does not call, might use a
        layer alone. So the layers that such a class holds, directly or in containers, are not
        merged. Those inside its other parts are, and it must not call them alone. A warning tells
        of each case. With ``to="batch_norm"`` the first case is an error, unless ``check=False``
        says that those layers are never used alone.

    Example:
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), BatchWhitening(16), nn.ReLU())
        >>> [type(each).__name__ for each in freeze(model)]
        ['Conv2d', 'Identity', 'ReLU']
        >>> [type(each).__name__ for each in freeze(model, to="batch_norm")]
        ['Conv2d', 'BatchNorm2d', 'ReLU']
    """
    tree.require_module(module)
    restores = to is not None and bool(check_choice("to", to, ["batch_norm"]))
    if own := tree.find(module, PerExampleWhitening):
        raise ValueError(
            f"{listing(own)} whiten each example by a matrix of its own, which no stock module "
            "repeats. Use `torch.export` or `torch.onnx.export`, which need no `freeze`."
        )
    ours = tree.find(module, BatchWhitening)
    for path, norm in ours.items():
        _require_affine(path, norm)
    example = None if data is None else next(batches(module, data, EXAMPLES))
    pairing = Pairing(module, example, trusting=restores and not check)
    if paths := [path for path, norm in ours.items() if norm in pairing.masked]:
        raise ValueError(f"{listing(paths)} are given a mask, which no stock module takes")

    like = tree.typical_tensor(module)
    replacements: dict[nn.Module, nn.Module] = {}
    counterparts: dict[nn.Module, Counterpart] = {}
    paths_of_replaced: dict[str, nn.Module] = {}
    for path, norm in ours.items():
        affine, source = Affine.of(norms.TorchNorm(norm)), pairing.sources.get(norm)
        [rank] = norm._ranks if len(norm._ranks) == 1 else [stock.RANKS.get(type(source))]
        if restores:
            changes = restoring.changes(module, path, pairing, rank)
        elif source is not None and stock.can_merge(source, affine, norm.axis, rank):
            changes = {source: stock.merged(source, affine), norm: nn.Identity()}
        else:
            own = like if norm.weight is None else norm.weight
            changes = {norm: stock.pointwise(affine, norm.axis, rank, own)}
        replacements |= changes
        *_, old = changes  # the norm, or the chain that `convert` made of one of timm's
        paths_of_replaced[path] = old
        counterpart = {changes[old]: Counterpart(old, affine.gain())}
        counterparts |= counterpart
        if check:  # by itself, which needs no data
            before, after = nn.Sequential(*changes), nn.Sequential(*changes.values())
            first = source if source in changes else norm
            batch = stock.made_up_input(first, rank, like=tree.typical_tensor(after))
            TorchReference(before, {path: old}, batch).require_same(after, counterpart)

    new = tree.rebuilt(module, replacements).eval()
    if check and pairing.batch is not None:
        TorchReference(module, paths_of_replaced, pairing.batch).require_same(new, counterparts)
    elif check and pairing.is_traceable and not graph.trace(new):
        raise ValueError(
            f"The copy of the {type(module).__name__} fails, so its `forward` may read an "
            "attribute of a BatchWhitening, which stock modules lack. `data` shows the error."
        )
    if not restores:
        pairing.warn_of_unmerged()
    if check:
        pairing.warn_of_unchecked(merged=replacements.keys() - paths_of_replaced.values())
    statistics = 2 * sum(norm.num_features for norm in ours.values())
    warn_of_growth(_count_parameters(module) + statistics, _count_parameters(new))
    return new


def _require_affine(path: str, norm: BatchWhitening) -> None:
    problem: str | None
    if norms.has_own_forward(norm):
        problem = "a `forward` of its own"
    elif norm.running_mean is None:
        problem = "no running statistics, but goes by each batch's"
    elif norm.running_mean.is_meta:
        problem = "no values, being on the meta device"
    else:
        problem = tree.extras(norm)
    if problem:
        raise ValueError(f"No stock module repeats {tree.label(path, norm)}: it has {problem}")


def _count_parameters(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())
