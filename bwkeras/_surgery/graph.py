"""Rebuilding a Sequential or Functional model with some of its layers replaced.

``keras.models.clone_model`` replaces layers, but folding has to tell apart the calls of one layer.
"""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from bwkeras._backends import keras_private
from bwkeras._surgery import copying
from bwkeras._surgery.copying import blank_copy, is_stock, with_sublayers
from bwref.internal import adapter, listing

_DROPOUTS = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One use of a layer in a model."""

    layer: Any
    source: "LayerCall | None"  # The call that makes its input, if nothing else reads that.
    is_output: bool
    node: Any = None


Planner = Callable[[list[LayerCall]], Mapping[LayerCall, Sequence[Any]]]
"""From one model's calls to those that change, each with the layers that take its place in turn."""


def require_reachable(model: keras.Model, layers: Collection[Any], advice: str) -> None:
    """Refuse ``layers`` that are called by Python code, which no graph describes."""
    hidden = [
        f"{layer.name!r} is inside {path!r} ({type(owner).__name__})"
        for path, owner, _ in _leaves(model, model.name)
        for layer in keras_private.sublayers(owner, recursive=True)
        if layer in layers
    ]
    if hidden:
        more = f"; and {len(hidden) - 5} more" if len(hidden) > 5 else ""
        raise ValueError(
            "Only layers of Sequential and Functional models can be replaced, and not those inside "
            f"a subclassed model or another layer: {'; '.join(hidden[:5])}{more}. {advice}"
        )


def leaf_layers(model: keras.Model) -> list[Any]:
    """The layers that are no graphs themselves, once each."""
    return list(dict.fromkeys(layer for _, layer, _ in _leaves(model, model.name)))


def masked_layers(model: keras.Model) -> set[Any]:
    """Those that a mask may reach."""
    return {layer for _, layer, nodes in _leaves(model, model.name) if any(map(_has_mask, nodes))}


def always_training(model: keras.Model) -> set[Any]:
    """Those that are called with ``training=True``, or are inside a model that is."""

    def visit(parent: keras.Model, inherited: bool) -> Iterator[Any]:
        for call in _calls(parent):
            given = call.node.keywords.get("training") if call.node else None
            training = inherited if given is None else given is True
            if _is_graph(call.layer):
                yield from visit(call.layer, training)
            elif training:
                yield call.layer

    return set(visit(model, False))


def operations(model: keras.Model) -> list[adapter.Operation]:
    """The calls of its layers, with those of nested models in their place."""
    found: list[adapter.Operation] = []

    def visit(layer: Any, sources: list[adapter.Operation]) -> list[adapter.Operation]:
        """The operations that make a layer's outputs, given those that make its inputs."""
        if not _is_graph(layer):
            is_dropout = isinstance(layer, _DROPOUTS) and layer.rate > 0
            has_weights = bool(getattr(layer, "weights", None))
            is_dense = isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense)
            found.append(adapter.Operation(layer, sources, is_dropout, has_weights, is_dense))
            return found[-1:]
        if isinstance(layer, keras.Sequential):
            for inner in layer.layers:
                sources = visit(inner, sources)
            return sources
        makers = {id(x): sources for x in layer.inputs}
        for call in _functional_calls(layer):
            made = visit(call.layer, [each for x in call.node.inputs for each in makers[id(x)]])
            makers.update((id(y), made) for y in call.node.outputs)
        return [each for y in layer.outputs for each in makers[id(y)]]

    visit(model, [])
    return found


def warn_if_masked(model: keras.Model, layers: Collection[Any]) -> None:
    masked = {layer.name for layer in masked_layers(model) if layer in layers}
    if masked:
        warnings.warn(
            f"A mask reaches {sorted(masked)}. BatchWhitening puts beta at masked positions and "
            "stock layers do not, so the values there change.",
            stacklevel=3,
        )


def rebuild(
    model: keras.Model, plan: Planner, *, keep_class: bool
) -> tuple[keras.Model, dict[Any, Any]]:
    """An uncompiled copy of ``model``, changed by ``plan`` at every level of nesting.

    With it comes the original of each layer that was copied as it is.
    """
    if not _is_graph(model):
        raise ValueError(
            f"Only Sequential and Functional models can be copied, and {model.name!r} is a "
            f"{type(model).__name__} with a `call` of its own"
        )
    copies: dict[Any, Any] = {}
    old_weights = set(map(id, model.weights))

    def copy(layer: Any) -> Any:
        if layer not in copies:
            copies[layer] = build(layer) if _is_graph(layer) else blank_copy(layer)
            if isinstance(layer, keras.Layer) and not (_is_graph(layer) or is_stock(type(layer))):
                copying.copy_missing_attributes(layer, copies[layer])
        return copies[layer]

    def build(old: keras.Model) -> keras.Model:
        is_sequential, calls = isinstance(old, keras.Sequential), _calls(old)
        for call in (call for call in calls if call.node):
            given = keras.tree.flatten(call.node.arguments({id(x): x for x in call.node.inputs}))
            copying.require_unshared(old_weights, call.layer.name, given)
        changes = plan(calls)
        layers = {call: changes[call] if call in changes else [copy(call.layer)] for call in calls}
        kind = _class_of(old, keras.Sequential if is_sequential else keras.Model, keep_class)
        new = (_stack if is_sequential else _connect)(old, kind, layers)
        keras_private.set_trainable_alone(new, old.trainable)
        _warn_of_own_variables(old)
        graphs.append((old, new))
        return new

    graphs: list[tuple[keras.Model, keras.Model]] = []
    new = build(model)
    if not new.built:
        new.build_from_config(model.get_build_config())
    for pair in graphs:
        copying.copy_missing_attributes(*pair, public=True)
    leaves = {
        old: twin
        for old, twin in copies.items()
        if isinstance(old, keras.Layer) and not _is_graph(old)
    }
    require_untied(leaves)
    for old, twin in leaves.items():
        copying.require_unshared(old_weights, old.name, twin)
        if twin is not old:
            copying.copy_state(old, twin)
        elif old.variables:
            warnings.warn(
                f"The layer {old.name!r} cannot be made again from its config, so both models use "
                "it, and its random seeds. Give it a `get_config` to part them.",
                stacklevel=3,
            )
    return new, {twin: old for old, twin in leaves.items()}


def classes_lost_from_files(model: keras.Model) -> list[str]:
    """The subclasses that `rebuild` makes plain, where that changes the copy's weights file.

    Such a file names a nested model by its class, and a layer by the attribute that holds it.
    """
    graphs = [each for each in with_sublayers(model) if _is_graph(each)]
    lost = [each for each in graphs if not is_stock(type(each).__init__)]
    held = [x for x in vars(model).values() if isinstance(x, keras.Layer) and x.weights]
    return [type(each).__name__ for each in lost if each is not model or held]


def plain_copy(model: keras.Model) -> keras.Model:
    return rebuild(model, lambda _: {}, keep_class=True)[0]


def _is_graph(layer: Any) -> bool:
    """Whether this is a Sequential or Functional model that runs just what its graph says."""
    has_graph = isinstance(layer, keras.Sequential | keras.Function)
    return has_graph and is_stock(type(layer).call)


def _leaves(
    layer: Any, path: str, nodes: Sequence[Any] = ()
) -> Iterator[tuple[str, Any, Sequence[Any]]]:
    """Each layer that is no graph, its path, and the calls of it or of a model around it."""
    nodes = [*nodes, *keras_private.calls_of(layer)]
    if _is_graph(layer):
        for inner in layer.layers:
            yield from _leaves(inner, f"{path}/{inner.name}", nodes)
    else:
        yield path, layer, nodes


def _has_mask(node: keras_private.Node) -> bool:
    attached = [keras_private.mask_of(x) for x in node.inputs]
    masks = keras.tree.flatten([node.keywords.get("mask"), attached])
    return any(mask is not None for mask in masks)


def require_untied(layers: Collection[keras.Layer]) -> None:
    owners: dict[int, keras.Layer] = {}
    for layer in layers:
        for weight in layer.weights:
            if (other := owners.setdefault(id(weight), layer)) is not layer:
                raise ValueError(
                    f"The layers {other.name!r} and {layer.name!r} share the weight "
                    f"{weight.path!r}, and their copies would not. Make them one layer that is "
                    "called twice."
                )


def _class_of(model: keras.Model, base: type, keep: bool) -> type:
    """A subclass that adds only methods, such as `train_step`, can be made like its base."""
    kind = type(model)
    if is_stock(kind):
        return base
    if keep and is_stock(kind.__init__):
        return kind
    added = [
        name
        for each in kind.__mro__
        if each is not object and not is_stock(each) and keras.Model in each.__mro__
        for name, value in vars(each).items()
        if callable(value) or isinstance(value, property)
    ]
    reason = "has a constructor of its own" if keep else "is no class of Keras's own"
    warnings.warn(
        f"{kind.__name__} {reason}, so the copy of {model.name!r} is a plain {base.__name__}, "
        f"without the methods that the class adds: {listing(added) or 'none'}.",
        stacklevel=2,
    )
    return base


def _warn_of_own_variables(model: keras.Model) -> None:
    called = [call.layer for call in _calls(model) if isinstance(call.layer, keras.Layer)]
    carried = {id(variable) for layer in called for variable in layer.weights}
    if lost := [variable.path for variable in model.weights if id(variable) not in carried]:
        warnings.warn(
            f"The copy of {model.name!r} lacks {listing(lost)}, which no layer of its graph holds.",
            stacklevel=2,
        )


def _calls(model: keras.Model) -> list[LayerCall]:
    return (
        _sequential_calls(model)
        if isinstance(model, keras.Sequential)
        else _functional_calls(model)
    )


def _sequential_calls(model: keras.Sequential) -> list[LayerCall]:
    calls: list[LayerCall] = []
    for number, layer in enumerate(model.layers, 1):
        calls.append(LayerCall(layer, calls[-1] if calls else None, number == len(model.layers)))
    return calls


def _stack(old: keras.Sequential, kind: type, layers: Mapping[LayerCall, Any]) -> keras.Model:
    """A Sequential model like ``old``, with these layers for each of its calls."""
    inputs = [blank_copy(x) for x in keras_private.input_layers(old)]
    return kind([*inputs, *(x for chain in layers.values() for x in chain)], name=old.name)


def _functional_calls(model: keras.Model) -> list[LayerCall]:
    # A model that was cut out of another also lists the nodes that made its inputs.
    given = {id(x) for x in model.inputs}
    nodes = [
        node
        for node in keras_private.calls_in(model)
        if not all(id(y) in given for y in node.outputs)
    ]
    outputs = {id(y) for y in model.outputs}
    readers = Counter([*outputs, *(id(x) for node in nodes for x in node.inputs)])
    calls: list[LayerCall] = []
    makers: dict[int, LayerCall] = {}
    for node in nodes:
        first = id(node.inputs[0])
        source = makers.get(first) if readers[first] == 1 else None
        calls.append(LayerCall(node.operation, source, id(node.outputs[0]) in outputs, node))
        makers[id(node.outputs[0])] = calls[-1]
    return calls


def _connect(old: keras.Model, kind: type, layers: Mapping[LayerCall, Any]) -> keras.Model:
    """A Functional model like ``old``, with these layers for each of its calls."""
    tensors = {id(x): _input_like(x) for x in old.inputs}
    for call, chain in layers.items():
        args, kwargs = call.node.arguments(tensors)
        if [type(layer) for layer in chain] == [type(call.layer)]:
            result = chain[0](*args, **kwargs)
        else:
            result = args[0] if args else kwargs["inputs"]
            for layer in chain:
                accepted = {"training", "mask"} & set(inspect.signature(layer.call).parameters)
                result = layer(result, **{key: kwargs[key] for key in accepted & set(kwargs)})
        tensors.update(zip(map(id, call.node.outputs), keras.tree.flatten(result), strict=True))
    inputs, outputs = (
        keras.tree.map_structure(lambda x: tensors[id(x)], nest) for nest in keras_private.ends(old)
    )
    return kind(inputs, outputs, name=old.name)


def _input_like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    maker = keras_private.maker_of(tensor)
    if isinstance(maker, keras.layers.InputLayer):
        return blank_copy(maker, optional=maker.optional).output  # Keras 3.12's config lacks it.
    return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name)
