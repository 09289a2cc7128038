"""Every use of Keras's private API. A Keras release that renames something is mended here."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras.src.backend.common import masking, symbolic_scope

TRACKING_PREFIX = "_self_"
"""What the attributes start with that Keras lets TensorFlow's checkpoints add to a layer."""


@dataclass(frozen=True)
class Node:
    """One call of a layer or an operation on symbolic tensors."""

    operation: Any
    inputs: list[Any]
    outputs: list[Any]
    keywords: Mapping[str, Any]
    _arguments: Any

    def arguments(self, tensors: Mapping[int, Any]) -> tuple[Any, dict[str, Any]]:
        """The call's arguments, with ``tensors[id(x)]`` in the place of each symbolic x."""
        args, kwargs = self._arguments.fill_in(tensors)
        return args, kwargs


def _node(node: Any) -> Node:
    arguments = node.arguments
    return Node(node.operation, node.input_tensors, node.outputs, arguments.kwargs, arguments)


def calls_of(layer: keras.Layer) -> list[Node]:
    """The symbolic calls of ``layer``, in any model."""
    return [_node(node) for node in layer._inbound_nodes]


def calls_in(model: keras.Model) -> list[Node]:
    """The calls in a Functional model, each after those that it reads."""
    levels = [level for _, level in sorted(model._nodes_by_depth.items(), reverse=True)]
    return [_node(node) for level in levels for node in level if not node.is_input]


def sublayers(layer: keras.Layer, *, recursive: bool) -> list[Any]:
    """The layers inside ``layer``. Only models have a public list of them."""
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def input_layers(model: keras.Sequential) -> list[Any]:
    """The ``InputLayer`` that a Sequential model starts with, if it has one."""
    return [layer for layer in model._layers[:1] if isinstance(layer, keras.layers.InputLayer)]


def ends(model: keras.Model) -> tuple[Any, Any]:
    """A Functional model's inputs and outputs, nested as they were given."""
    return model._inputs_struct, model._outputs_struct


def maker_of(tensor: keras.KerasTensor) -> Any:
    return tensor._keras_history.operation


def mask_of(tensor: Any) -> Any:
    """The mask that an earlier layer has attached to a tensor."""
    return masking.get_keras_mask(tensor)


def set_trainable_alone(layer: keras.Layer, trainable: bool) -> None:
    """The public setter would overwrite the flags of the layers inside."""
    if layer._trainable != trainable:
        layer._trainable = trainable


def is_inferring_shapes() -> bool:
    """Whether Keras is calling a layer only to learn the shape of its output."""
    return bool(symbolic_scope.in_symbolic_scope())


def progress_bars() -> list[Any]:
    """The ``ProgbarLogger`` of the `fit` that is calling a callback now, if it has one.

    Keras tells a callback nothing of the others, so their list is looked for among its callers.
    """
    owners = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name == "on_train_begin"
    )
    lists = [each for each in owners if isinstance(each, keras.callbacks.CallbackList)]
    return [
        x for each in lists for x in each.callbacks if isinstance(x, keras.callbacks.ProgbarLogger)
    ]


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """As they were given. `get_compile_config` would serialize them, which not all allow."""
    return dict(model._compile_config.config)


def learning_rate(optimizer: Any) -> Any:
    """The variable, schedule or function, where the public name has only its present value."""
    return optimizer._learning_rate


def config_without_rate(optimizer: Any) -> dict[str, Any]:
    """A schedule of the user's own need not have a config."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), _learning_rate=None)
    return dict(twin.get_config())


def variables_without_decay(optimizer: Any) -> Any:
    """The keys of those that `exclude_from_weight_decay` was given as a list."""
    return getattr(optimizer, "_exclude_from_weight_decay", ())


def copy_decay_exclusions(old: Any, new: Any, twins: Sequence[tuple[Any, Any]]) -> None:
    """Repeat `exclude_from_weight_decay`, which no config holds, for the twins of the weights."""
    keys = variables_without_decay(old)
    pattern = getattr(old, "_exclude_from_weight_decay_pattern", None)
    if keys or pattern:
        excluded = [twin for weight, twin in twins if old._var_key(weight) in keys]
        new.exclude_from_weight_decay(excluded, pattern and [pattern.pattern])


def first_metric(model: keras.Model) -> tuple[str, bool | None] | None:
    """The name of a trained model's first metric, and whether higher is better if it says."""
    if not (metrics := model._compile_metrics and model._compile_metrics.metrics):
        return None
    direction = getattr(metrics[0], "_direction", None)
    return metrics[0].name, direction and direction == "up"
