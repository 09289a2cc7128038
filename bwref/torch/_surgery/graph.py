"""Which module's output goes to a BatchWhitening and nowhere else, as ``torch.fx`` sees it."""

import inspect
import warnings
from collections import defaultdict
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor, fx, nn, random
from torch.overrides import TorchFunctionMode

from bwref._arrays.torch_private import BatchNorm, children, tree_leaves
from bwref.torch._module import BatchWhitening
from bwref.torch._surgery import tree

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_TESTS_OF_TYPE = {"isinstance", "is_tensor", "type", "hasattr"}


class Reading(NamedTuple):
    sources: dict[BatchWhitening, nn.Module]
    """For a norm, the module that feeds it in all its calls, and that nothing else uses."""
    masked: set[BatchWhitening]
    """Those that are given a mask, even if it is None."""
    complete: bool
    """Whether ``forward`` has no other path than the one that was read."""


class _Tracer(fx.Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[ref[Any]] = []
        self.entered: list[nn.Module] = []

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        leaf = isinstance(module, BatchNorm) or bool(super().is_leaf_module(module, path))
        self.entered += [] if leaf else [module]
        return leaf

    def proxy(self, node: Any) -> Any:
        self.values.append(ref(value := super().proxy(node)))
        return value


class _Uses(TorchFunctionMode):
    """Notes the tensors that are computed with directly, which leaves no node in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ != "__get__" or isinstance(result, Tensor):
            self.found.update(map(id, tree_leaves((args, kwargs))))
        return result


class Trace(NamedTuple):
    graph: fx.Graph
    twin: nn.Module
    """The copy that was traced, whose modules the graph names."""
    originals: dict[nn.Module, nn.Module]
    tracer: _Tracer
    used: set[int]


def read(module: nn.Module) -> Reading | None:
    """What ``forward`` does at inference, or None if it cannot be traced."""
    if _Tracer().is_leaf_module(module, ""):
        return None if any(module.children()) else Reading({}, set(), True)
    if (traced := trace(module)) is None:
        return None
    parameters = inspect.signature(module.forward).parameters.values()
    variadic = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters)
    optional = any(x.default is not x.empty for x in parameters)
    return _read(traced)._replace(complete=False) if optional or variadic else _read(traced)


def mentioned(module: nn.Module, method: str = "forward") -> set[str]:
    """The names in the code of a method, and in that of the module's methods which it names."""
    names: set[str] = set()
    pending = [inspect.unwrap(getattr(type(module), method)).__code__]
    while pending:
        code = pending.pop()
        methods = [getattr(type(module), x, None) for x in set(code.co_names) - names]
        names |= set(code.co_names)
        pending += [x for x in code.co_consts if inspect.iscode(x)]
        pending += [
            x.__code__
            for x in methods
            if inspect.isfunction(x) and not hasattr(nn.Module, x.__name__)
        ]
    return names


def may_reach(module: nn.Module, inner: nn.Module) -> bool:
    """Whether the code of ``module`` names all that it needs to get at ``inner``."""
    names = mentioned(module)

    def within(parent: nn.Module) -> bool:
        everything = parent is module or isinstance(parent, _CONTAINERS)
        named = (x for name, x in children(parent).items() if everything or name in names)
        return any(x is inner or within(x) for x in named)

    return type(module).forward not in (nn.Module.forward, nn.Sequential.forward) and within(module)


def named_by_other_methods(root: nn.Module) -> set[nn.Module]:
    """The layers that a public method besides ``forward`` may call, and whose outputs must stay."""
    found: set[nn.Module] = set()

    def add(parent: nn.Module, names: set[str]) -> None:
        for name, child in children(parent).items():
            if isinstance(parent, _CONTAINERS) or name in names:
                found.add(child)
                add(child, names)

    for module in root.modules():
        if type(module).__module__.startswith("torch."):
            continue
        methods = dict(inspect.getmembers(type(module), inspect.isfunction))
        for method in methods.keys() - mentioned(module) - set(dir(nn.Sequential)):
            if not method.startswith("_"):
                add(module, mentioned(module, method))
    return found


def trace(module: nn.Module, *, training: bool = False) -> Trace | None:
    """Follow ``forward``, with its optional arguments left to their defaults."""
    parameters = inspect.signature(module.forward).parameters.values()
    fixed = {x.name: x.default for x in parameters if x.default is not x.empty}
    # Tracing runs the user's code, which may write to its modules. So it gets ones of its own.
    shared = (*module.parameters(), *filter(nn.parameter.is_lazy, module.buffers()))
    memo = {id(x): x for x in shared}
    twin = tree.rebuilt(module, {}, memo).train(training)
    originals = {memo[id(x)]: x for x in module.modules() if id(x) in memo}
    try:
        with warnings.catch_warnings(), random.fork_rng([]), _Uses() as uses:
            warnings.simplefilter("ignore")
            graph = (tracer := _Tracer()).trace(twin, fixed)
    except Exception:  # Code that meets a value without content may raise anything.
        return None
    return Trace(graph, twin, originals, tracer, uses.found)


def _read(traced: Trace) -> Reading:
    graph, twin, originals, tracer, used = traced
    calls = defaultdict(list)
    for node in graph.find_nodes(op="call_module"):
        calls[twin.get_submodule(node.target)].append(node)
    # A value that outlives the call was stored somewhere.
    escaped = {value.node for each in tracer.values if (value := each()) is not None}
    parameters = dict(twin.named_parameters(remove_duplicate=False))
    read = used | {id(parameters.get(x.target)) for x in graph.find_nodes(op="get_attr")}
    # What a leaf does with its children is not in the graph.
    hidden = {x for leaf in calls for child in leaf.children() for x in child.modules()}

    def feeder(node: Any) -> Any:
        """The call whose output reaches this one, and only this one, unchanged."""
        if len(inputs := node.all_input_nodes) != 1:
            return None
        [source] = inputs
        if source.op != "call_module" or len(source.users) > 1 or source in escaped:
            return None
        layer = twin.get_submodule(source.target)
        if tree.extras(layer):
            return None
        return feeder(source) if type(layer) is nn.Identity else source

    # What stands for a tensor in a trace fails a test for one.
    tests = any(mentioned(x) & _TESTS_OF_TYPE for x in (twin, *tracer.entered))
    reading = Reading({}, set(), not tests)
    for norm, nodes in calls.items():
        if not isinstance(norm, BatchWhitening) or norm in hidden:
            continue
        if any(len(node.args) + len(node.kwargs) > 1 for node in nodes):
            reading.masked.add(originals[norm])
        feeders = [feeder(node) for node in nodes]
        layer = feeders[0] and twin.get_submodule(feeders[0].target)
        if layer is None or set(feeders) != set(calls[layer]) or layer in hidden:
            continue
        if not any(id(x) in read for x in layer.parameters()):
            reading.sources[originals[norm]] = originals[layer]
    return reading
