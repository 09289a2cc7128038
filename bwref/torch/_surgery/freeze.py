"""An inference module that needs nothing but PyTorch."""

from typing import Any

from torch import nn

from bwref._arrays.checks import check_choice, listing
from bwref._tools.affine import Affine, kernel_gain, warn_of_growth
from bwref._tools.checking import EXAMPLES, Counterpart
from bwref.torch._family import PerExampleWhitening
from bwref.torch._fitted import PatchWhitening, Whitening
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import fitted, graph, norms, restoring, stock, tree
from bwref.torch._surgery.adapter import TorchReference
from bwref.torch._surgery.data import batches
from bwref.torch._surgery.pairing import Pairing


def freeze(
    module: nn.Module, *, to: str | None = None, data: Any = None, check: bool = True
) -> Any:
    """A copy of a module in ``eval()``, with stock modules in place of those that whiten.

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

        `Whitening` and `PatchWhitening` each become a ``GraphModule`` that subtracts the mean, and
        then multiplies or runs a ``Conv2d``. The latter takes in a ``Conv2d`` that directly follows
        and alone reads it, unless that one pads or has groups. After a padded `PatchWhitening` it
        must be 1 × 1, with a stride of 1. Autocast rounds that convolution as it does any other,
        and leaves `Whitening`'s product in float32.

    Back to batch norm:
        With ``to="batch_norm"``, the layer before takes on the mixing of the features, and a batch
        norm does the rest. That is the one that `convert` replaced, with its class and settings, so
        the original class loads the ``state_dict`` strictly and predicts the same. A module that
        was built by hand becomes a stock batch norm with the same arguments. A module that cannot
        be merged is refused by name, and so is one with tied parameters. A float32 norm that
        has not trained since `convert` gets its old numbers back. Another's running variances are
        estimates, which matters only in further training. `Whitening` and `PatchWhitening` stay as
        they are.

    Limits:
        ``forward`` is read with ``torch.fx``, and what is merged is confirmed by a run on ``data``
        or on a made-up input. A warning says if none fits. Where ``forward`` branches on the input,
        tests its type or has optional arguments, pass ``data``. Merging then happens within the
        parts that can be read.

        A path that was not read, or a public method that ``forward`` does not call, might use a
        layer alone. So the layers that such a class holds, directly or in containers, are not
        merged. Those inside its other parts are, and it must not call them alone. A warning tells
        of each case. With ``to="batch_norm"`` the first case is an error, unless ``check=False``
        says that those layers are never used alone. The first norm of timm's ResNet needs that.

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
    fixed = {} if restores else tree.find(module, (PatchWhitening, Whitening))
    for path, each in fixed.items():
        _refuse(path, each, fitted.obstacle(each))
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

    followers = {x: conv for conv, x in pairing.sources.items() if fitted.can_merge(x, conv)}
    for path, each in fixed.items():
        old = followers.get(each, each)
        # A follower may have taken in the norm after it, whose check then covers it.
        last = replacements.get(old, old)
        stand_in, gain = _for_fitted(path, each, last, check)
        replacements |= {each: nn.Identity(), old: stand_in} if old is not each else {old: stand_in}
        if last is old:
            paths_of_replaced[path], counterparts[stand_in] = old, Counterpart(old, gain)

    new = tree.rebuilt(module, replacements).eval()
    if check and pairing.batch is not None:
        TorchReference(module, paths_of_replaced, pairing.batch).require_same(new, counterparts)
    elif check and pairing.is_traceable and not graph.trace(new):
        raise ValueError(
            f"The copy of the {type(module).__name__} fails, so its `forward` may read an "
            "attribute of a BatchWhitening or another replaced module, which stock modules lack. "
            "`data` shows the error."
        )
    if not restores:
        pairing.warn_of_unmerged()
    if check:
        pairing.warn_of_unchecked(merged=replacements.keys() - paths_of_replaced.values())
    statistics = 2 * sum(norm.num_features for norm in ours.values())
    statistics += sum(buffer.numel() for each in fixed.values() for buffer in each.buffers())
    warn_of_growth(_count_parameters(module) + statistics, _count_parameters(new))
    return new


def _for_fitted(path: str, first: Any, last: Any, check: bool) -> tuple[nn.Module, float]:
    """What replaces a fitted module and ``last``, which may be itself, and its gain for checks."""
    if isinstance(first, Whitening):
        new, gain, side = fitted.product(first), 0.0, 1
    elif last is first:
        new, side = fitted.convolution(first), max(first.kernel_size)
        gain = kernel_gain(norms.to_numpy(first.kernel))  # A GPU's convolution may round to TF32.
    else:
        new, gain = fitted.convolution(first, last), kernel_gain(norms.to_numpy(last.weight), 0)
        side = max(new.get_parameter("conv.weight").shape[2:])
    if check:  # by itself, which needs no data
        before = nn.Sequential(first) if last is first else nn.Sequential(first, last)
        batch = stock.made_up_input(first, side=side, like=tree.typical_tensor(before))
        reference = TorchReference(before, {path: last}, batch)
        reference.require_same(nn.Sequential(new), {new: Counterpart(last, gain)})
    return new, gain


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
    _refuse(path, norm, problem)


def _refuse(path: str, module: nn.Module, problem: str | None) -> None:
    if problem:
        raise ValueError(f"No stock module repeats {tree.label(path, module)}: it has {problem}")


def _count_parameters(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters())
