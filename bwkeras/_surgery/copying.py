"""A layer's copy: made from its configuration, and given its state but none of its objects."""

import copy
import inspect
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from functools import cache, partial
from typing import Any

import keras
import numpy as np

from bwkeras._backends import keras_private
from bwkeras._inspect.layers import replacing, to_numpy
from bwref.internal import namespace_of


def blank_copy(layer: Any, **changes: Any) -> Any:
    """An unbuilt layer, or an operation, with the same configuration but for ``changes``.

    A layer with no weights that cannot be made again is returned itself.
    """
    if not isinstance(layer, keras.Layer):
        return type(layer).from_config(layer.get_config())
    if isinstance(layer, keras.layers.Lambda):
        return layer
    if type(layer) is keras.layers.TorchModuleWrapper:  # Its config is a pickle.
        return type(layer)(copy.deepcopy(layer.module), layer.name, layer.output_shape)
    try:
        return _from_config(layer, changes)
    except (NotImplementedError, TypeError, ValueError) as error:
        if not layer.weights:
            return layer
        raise ValueError(
            f"The layer {layer.name!r} cannot be copied, since {type(layer).__name__} cannot be "
            "made again from its config. Give it a `get_config` that returns the arguments of its "
            "constructor, as saving the model needs too."
        ) from error


def with_sublayers(layer: keras.Layer) -> list[Any]:
    return [layer, *keras_private.sublayers(layer, recursive=True)]


def is_stock(value: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return str(getattr(value, "__module__", "")).split(".")[0] == "keras"


def is_users_function(value: Any) -> bool:
    return (inspect.isfunction(value) and not is_stock(value)) or isinstance(value, partial)


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """As `keras.tree.map_structure`, which would sort the keys of a dict."""
    if isinstance(nest, dict):
        return {key: mapped(function, value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        parts = [mapped(function, part) for part in nest]
        if isinstance(nest, list):
            return parts
        return getattr(nest, "_make", tuple)(parts)
    return function(nest)


def _from_config(layer: keras.Layer, changes: Mapping[str, Any]) -> Any:
    # A config holds a function by its name, which a lambda lacks and two closures can share. So
    # while the config is read, each function has a stand-in with a name of its own.
    held = [(each, *item) for each in with_sublayers(layer) for item in vars(each).items()]
    functions = {
        _stand_in(f"function_{number}", value): (owner, name, value)
        for number, (owner, name, value) in enumerate(held)
        if is_users_function(value) and not hasattr(type(owner), name)
    }
    with replacing((owner, name, stand_in) for stand_in, (owner, name, _) in functions.items()):
        config = layer.get_config()

    def own(value: Any) -> Any:
        if isinstance(value, keras.Layer):  # Some configs hold their layers unserialized.
            return blank_copy(value)
        return functions[value][-1] if inspect.isfunction(value) and value in functions else value

    # The classes that the config may name, which the user need not register.
    kinds = {type(part) for owner, _, value in held for part in (owner, value)}
    objects = {k.__name__: k for k in kinds if hasattr(k, "get_config") and not is_stock(k)}
    objects |= {stand_in.__name__: value for stand_in, (*_, value) in functions.items()}
    with keras.saving.custom_object_scope(objects):
        return type(layer).from_config({**mapped(own, config), **changes})


def _stand_in(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    stand_in.__name__ = name
    return stand_in


_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.ndarray, np.generic)


def copy_missing_attributes(original: Any, copy: Any, *, public: bool = False) -> None:
    """Carry over what was set after construction, which the copy may need to be built."""
    for name, value in _attributes(original).items():
        wanted = not (public and name.startswith("_")) and not hasattr(copy, name)
        if wanted and (_is_data(value) or is_users_function(value)):
            setattr(copy, name, _fresh(value))


def copy_state(original: keras.Layer, copy: keras.Layer) -> None:
    """Give a built copy the variables, vocabularies, attributes and flags of its original."""
    olds, news = with_sublayers(original), with_sublayers(copy)
    if [type(layer) for layer in olds] != [type(layer) for layer in news]:
        raise _unlike(original, "layers inside")
    pairs = list(zip(olds, news, strict=True))
    for old, new in pairs:
        _adapt(old, new)
    for old, new in pairs:
        _require_alike(original, old.weights, new.weights)

    for old, new in pairs:
        new.trainable = old.trainable
        _copy_as_saved(old, new)
        for name, value in _attributes(old).items():
            if _is_data(value) and not (name.startswith("_") and is_stock(type(old))):
                setattr(new, name, _fresh(value))
    # Last, since saving merges LoRA's factors, and leaves out seeds and an RNN's states.
    for ours, theirs in ((_own_variables(old), _own_variables(new)) for old, new in pairs):
        if len(ours) != len(theirs):  # Dropout has a seed only if it was made with a rate.
            ours, theirs = ([x for x in each if not _is_seed(x)] for each in (ours, theirs))
        _require_alike(original, ours, theirs)
        for old, new in zip(ours, theirs, strict=True):
            # Through NumPy: JAX would share the buffers, and a step of either model frees its own.
            new.assign(np.array(to_numpy(old)))
            if isinstance(old, keras.Variable):
                for name in ("trainable", "regularizer", "constraint"):
                    setattr(new, name, getattr(old, name))


def require_unshared(old_weights: Set[int], name: str, held: Any) -> None:
    """Refuse the copy of the layer ``name`` if what it holds reaches a weight with such an id."""
    if any(id(weight) in old_weights for weight in _reached(held)):
        raise ValueError(
            f"The layer {name!r} cannot be copied: its copy would still use a variable of "
            "the old model. Have a layer create the variables and layers that it uses."
        )


def _reached(held: Any) -> Iterator[Any]:
    """The weights in a nest of variables and layers, and those that the layers' functions use."""
    for value in _flat(held):
        yield from _weights(value)
        for layer in with_sublayers(value) if isinstance(value, keras.Layer) else ():
            for function in filter(is_users_function, _attributes(layer).values()):
                yield from (weight for each in _captured(function) for weight in _weights(each))


def _weights(value: Any) -> list[Any]:
    if isinstance(value, keras.Layer):
        return list(value.weights)
    return [value] if isinstance(value, keras.Variable) else []


def _captured(function: Any) -> Iterator[Any]:
    if isinstance(function, partial):
        return _flat([function.args, function.keywords])
    variables = inspect.getclosurevars(function)
    return _flat([variables.nonlocals, variables.globals, function.__defaults__])


def _require_alike(layer: keras.Layer, ours: list[Any], theirs: list[Any]) -> None:
    if Counter(map(_kind, ours)) != Counter(map(_kind, theirs)):
        raise _unlike(layer, "weights")


def _is_seed(variable: Any) -> bool:
    return bool(variable.name == "seed_generator_state")


def _unlike(original: keras.Layer, what: str) -> ValueError:
    return ValueError(
        f"The layer {original.name!r} cannot be copied: made again from its config, it has other "
        f"{what}. Its `get_config` must return all the arguments of its constructor."
    )


def _adapt(old: keras.Layer, new: keras.Layer) -> None:
    """Repeat what was done to a layer inside another, whose config does not tell of it."""
    if new.dtype_policy.name != old.dtype_policy.name:
        if old.quantization_mode and not new.quantization_mode:
            new.quantize(old.quantization_mode)
        new.dtype_policy = old.dtype_policy
    if getattr(old, "lora_enabled", False) and not new.lora_enabled:
        new.enable_lora(old.lora_rank, old.lora_alpha)


def _copy_as_saved(old: keras.Layer, new: keras.Layer) -> None:
    """The route that saving takes, on which a layer refreshes what it derives from its weights."""
    store: dict[str, Any] = {}
    old.save_own_variables(store)
    new.load_own_variables(
        {
            key: np.array(to_numpy(x)) if _is_variable(x) or keras.ops.is_tensor(x) else _fresh(x)
            for key, x in store.items()
        }
    )
    if hasattr(old, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            old.save_assets(folder)
            new.load_assets(folder)


def _own_variables(layer: keras.Layer) -> list[Any]:
    """Those that Keras tracks and those that are only attributes, in an order that copies share."""
    inner = keras_private.sublayers(layer, recursive=False)
    others = {id(variable) for each in inner for variable in each.variables}
    held = [*layer.variables, *filter(_is_variable, _flat(_attributes(layer)))]
    own = {id(variable): variable for variable in held if id(variable) not in others}

    def order(variable: Any) -> tuple[str, int]:
        # Unnamed variables are numbered as they are made, across all models.
        stem, number = re.findall(r"^(.*?)(?:_(\d+))?$", variable.name)[0]
        return stem, int(number or 0)

    return sorted(own.values(), key=order)


def _kind(variable: Any) -> tuple[Any, ...]:
    return tuple(variable.shape), variable.dtype


@cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(keras.Layer(name="plain")))


def _attributes(layer: Any) -> dict[str, Any]:
    """A layer's own attributes, without those that Keras and the backend keep on every layer."""
    return {
        name: value
        for name, value in vars(layer).items()
        if not (name in _bookkeeping() or hasattr(type(layer), name))
        and not name.startswith(keras_private.TRACKING_PREFIX)
    }


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _flat(part)
    else:
        yield value


def _is_variable(value: Any) -> bool:
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def _is_data(value: Any) -> bool:
    def is_constant(leaf: Any) -> bool:  # A tensor left over from a trace has no value.
        is_tensor = keras.ops.is_tensor(leaf) and not _is_variable(leaf)
        return is_tensor and namespace_of(leaf).is_concrete(leaf)

    return all(isinstance(leaf, _PLAIN) or is_constant(leaf) for leaf in _flat(value))


def _fresh(value: Any) -> Any:
    def fresh(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        return keras.ops.copy(keras.ops.stop_gradient(leaf)) if keras.ops.is_tensor(leaf) else leaf

    return mapped(fresh, value)
