"""What a module's ``forward`` does, as far as ``torch.fx`` can follow it."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor, fx, nn, random
from torch.overrides import TorchFunctionMode

from bwref._arrays.torch_private import BatchNorm, Dropout, tree_leaves
from bwref._tools.adapter import Operation
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import fitted, tree

_READS_ONLY_THE_SHAPE = ("size", "dim", "numel", "getattr")


class _Tracer(fx.Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[ref[Any]] = []

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        return isinstance(module, BatchNorm) or bool(super().is_leaf_module(module, path))

    def proxy(self, node: Any) -> Any:
        self.values.append(ref(value := super().proxy(node)))
        return value


class _DirectUses(TorchFunctionMode):
    """Notes the real tensors that are computed with, which leaves no node in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ != "__get__" or isinstance(result, Tensor):  # not a shape or a dtype
            self.ids.update(map(id, tree_leaves((args, kwargs))))
        return result


class Trace(NamedTuple):
    """One path through ``forward``: the one that its optional arguments' defaults choose."""

    graph: fx.Graph
    layers: dict[fx.Node, nn.Module]  # the module that each node calls, if it calls one
    stored: set[fx.Node]  # those whose values outlive the call, in an attribute or elsewhere
    used_parameters: set[int]  # the ids of those that `forward` computes with by itself
    used_methods: set[tuple[nn.Module, str]]  # of `public_methods`


def public_methods(module: nn.Module) -> list[str]:
    """The methods besides ``forward`` by which a user might run some of its layers on an input."""
    return [
        name
        for name, method in inspect.getmembers(type(module), inspect.isfunction)
        if not (name.startswith("_") or hasattr(nn.Sequential, name))
        and not (method.__module__ or "").startswith(("torch.", "bwref."))
        and len(inspect.signature(method).parameters) > 1
    ]


def trace(module: nn.Module, *, training: bool = False) -> Trace | None:
    """None if ``forward`` cannot be followed, as when it branches on its input."""
    if _Tracer().is_leaf_module(module, ""):
        return None
    parameters = inspect.signature(module.forward).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
    # Tracing runs the user's code, which may write to its modules. So it gets ones of its own.
    shared = (*module.parameters(), *filter(nn.parameter.is_lazy, module.buffers()))
    memo = {id(x): x for x in shared}
    twin = tree.rebuilt(module, {}, memo).train(training)
    originals = {memo[id(x)]: x for x in module.modules() if id(x) in memo}

    used_methods = set()

    def noting(key: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        used_methods.add(key)
        return method(*args, **kwargs)

    for copy, original in originals.items():
        for name in public_methods(copy):
            vars(copy)[name] = partial(noting, (original, name), getattr(copy, name))
    try:
        with warnings.catch_warnings(), random.fork_rng([]), _DirectUses() as uses:
            warnings.simplefilter("ignore")
            graph = (tracer := _Tracer()).trace(twin, defaults)
        nodes = graph.find_nodes(op="call_module")
        layers = {node: originals[twin.get_submodule(node.target)] for node in nodes}
    except Exception:  # Code that meets a value without content may raise anything.
        return None
    stored = {value.node for each in tracer.values if (value := each()) is not None}
    by_name = dict(twin.named_parameters(remove_duplicate=False))
    fetched = {id(by_name.get(node.target)) for node in graph.find_nodes(op="get_attr")}
    return Trace(graph, layers, stored, uses.ids | fetched, used_methods)


def given_a_mask(traced: Trace) -> set[nn.Module]:
    """The modules that are called with more than their input, even if that is None."""
    return {x for node, x in traced.layers.items() if len(node.args) + len(node.kwargs) > 1}


def sources(traced: Trace) -> dict[nn.Module, nn.Module]:
    """For each norm, the module that feeds it in all its calls, if nothing else uses that.

    The same for each convolution that can take in the `PatchWhitening` before it.
    """
    calls = defaultdict(set)
    for node, layer in traced.layers.items():
        calls[layer].add(node)
    # What a leaf does with its children is not in the graph.
    hidden = {x for leaf in calls for child in leaf.children() for x in child.modules()}

    def feeder(node: fx.Node) -> Any:
        """The call whose output reaches this one, and only this one, unchanged."""
        if len(node.all_input_nodes) != 1:
            return None
        [source] = node.all_input_nodes
        layer = traced.layers.get(source)
        if layer is None or len(source.users) > 1 or source in traced.stored or tree.extras(layer):
            return None
        return feeder(source) if type(layer) is nn.Identity else source

    found = {}
    for reader, nodes in calls.items():
        feeders = set(map(feeder, nodes))
        layer = traced.layers.get(next(iter(feeders)))
        if layer is None or feeders != calls[layer] or hidden & {reader, layer}:
            continue
        is_norm = isinstance(reader, BatchWhitening)
        if is_norm or fitted.can_merge(layer, reader):
            changed = layer if is_norm else reader
            if traced.used_parameters.isdisjoint(map(id, changed.parameters())):
                found[reader] = layer
    return found


def operations(module: nn.Module) -> list[Operation]:
    """The steps of ``forward`` in training."""
    if traced := trace(module, training=True):
        return _traced_operations(traced)
    # Its parts may still be traced. Between them, go by the order in which they were added.
    chain: list[Operation] = []
    for layer in module.modules():
        if isinstance(layer, BatchNorm) or not any(layer.children()):
            chain.append(_call_of(layer, chain[-1:]))
    parts = (child for child in module.children() if tree.find(child, BatchNorm))
    return [*chain, *(operation for part in parts for operation in operations(part))]


def _traced_operations(traced: Trace) -> list[Operation]:
    found: dict[fx.Node, Operation] = {}
    weights: set[fx.Node] = set()  # the values that do not depend on the input
    for node in traced.graph.nodes:
        name, inputs = getattr(node.target, "__name__", node.target), node.all_input_nodes
        before = [found[x] for x in inputs if x in found]
        if node in traced.layers:
            found[node] = _call_of(traced.layers[node], before)
        elif node.op != "placeholder" and weights.issuperset(inputs):
            weights.add(node)
        elif name not in _READS_ONLY_THE_SHAPE:
            drops = node.op == "call_function" and "dropout" in name and node.kwargs.get("p") != 0
            found[node] = Operation(None, before, drops, not weights.isdisjoint(inputs))
    return list(found.values())


def _call_of(layer: nn.Module, before: list[Operation]) -> Operation:
    drops = isinstance(layer, Dropout) and layer.p > 0
    has_weights = bool([*layer.parameters(), *layer.buffers()])
    return Operation(layer, before, drops, has_weights, isinstance(layer, nn.Linear))
