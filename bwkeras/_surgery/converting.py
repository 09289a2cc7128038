"""From BatchNormalization to BatchWhitening, in a trained model."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from bwkeras import _model_inputs, _model_layers
from bwkeras._surgery import graph, statistics
from bwkeras.layers import BatchWhitening
from bwref import Moments
from bwref._affine import matching_recovery
from bwref._namespaces import namespace_of

_NORM = keras.layers.BatchNormalization
_CARRIED = (
    *("name", "axis", "momentum", "epsilon", "center", "scale", "synchronized"),
    *("beta_initializer", "beta_regularizer", "beta_constraint", "activity_regularizer"),
    *("gamma_initializer", "gamma_regularizer", "gamma_constraint"),
)


def convert(
    model: keras.Model,
    layers: Iterable[str] | Callable[[Any], bool] | None = None,
    *,
    data: Any = None,
    verbose: bool = True,
    **layer_arguments: Any,
) -> keras.Model:
    """A copy of a model with `BatchWhitening` in place of ``BatchNormalization``.

    Each new layer takes over the old one's name, axis, momentum, ε, γ, β, regularizers, dtype and
    ``trainable``. Every other weight is copied, and the original is not changed.

    With ``data`` and ``recovery="coloring"``, **the predictions stay the same**: each coloring
    starts as ``diag(γ / √(σ² + ε)) G⁻¹``, so fine-tuning starts from the model's accuracy.
    Otherwise the copy computes another function, and needs training.

    Args:
        model: A built Sequential or Functional model, which may contain others.
        layers: Which ``BatchNormalization`` layers to replace: None for all, a list of names or
            paths (``"backbone/norm"``), or a function from such a layer to whether it is chosen.
        data: Inputs, as for `recalibrate`, to set the new layers' moving statistics from. Without
            it they start from the old layers' means and variances, with no correlations.
        verbose: Whether to show a progress bar over ``data``.
        **layer_arguments: For `BatchWhitening`. They override what is taken over.

    Returns:
        The new model, not compiled.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(100, 4)).astype("float32")
        >>> stack = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.BatchNormalization()]
        >>> model = keras.Sequential(stack)
        >>> new = convert(model, data=x, method="zca", recovery="coloring", verbose=False)
        >>> type(new.layers[-1]).__name__
        'BatchWhitening'
        >>> np.allclose(new.predict(x, verbose=0), model.predict(x, verbose=0), atol=1e-4)
        True
    """
    _model_layers.require_built(model)
    chosen = _choose(model, layers)
    graph.require_reachable(
        model,
        list(chosen.values()),
        "Leave them out with `layers`, or write BatchWhitening in their place in the source.",
    )
    keeps_predictions = data is not None and layer_arguments.get("recovery") == "coloring"
    successors = {
        old: _successor(old, layer_arguments, keeps_predictions) for old in chosen.values()
    }
    batches = None if data is None else _model_inputs.batches(model, data)

    def plan(calls: list[graph.Call]) -> dict[graph.Call, Any]:
        return {call: successors[call.layer] for call in calls if call.layer in successors}

    new = graph.rebuild(model, plan, keep_class=True)
    for old, layer in successors.items():
        _take_over(old, layer)
    if batches is None:
        return new

    norms = {path: successors[old] for path, old in chosen.items()}
    if keeps_predictions:
        graph.warn_if_masked(model, successors)
        pooled = statistics.pool(
            model, chosen, batches, verbose=verbose, on_behalf_of=successors.get
        )
    else:
        pooled = statistics.pool(new, norms, batches, verbose=verbose)
    if unseen := [path for path in norms if path not in pooled]:
        raise ValueError(f"No sample of `data` reached {_model_layers.listing(unseen)}")
    for path, layer in norms.items():
        statistics.store(layer, pooled[path])
        if keeps_predictions:
            _match(chosen[path], layer)
    return new


def _choose(model: keras.Model, layers: Any) -> dict[str, Any]:
    everything = _model_layers.find(model, keras.Layer)
    norms = {path: layer for path, layer in everything.items() if isinstance(layer, _NORM)}
    if not norms:
        raise ValueError(f"The model {model.name!r} has no BatchNormalization layer")
    if layers is None:
        chosen = norms
    elif callable(layers) and not isinstance(layers, keras.Layer):
        chosen = {path: layer for path, layer in norms.items() if layers(layer)}
    else:
        names = [layers] if isinstance(layers, str) or not isinstance(layers, Iterable) else layers
        chosen = {path: norms[path] for name in names for path in _named(everything, norms, name)}
    if not chosen:
        raise ValueError(f"`layers` chooses none of {_model_layers.listing(norms)}")
    for path, layer in chosen.items():
        if type(layer).call is not _NORM.call:
            raise ValueError(
                f"{path!r} is a {type(layer).__name__} with a `call` of its own, which "
                "BatchWhitening would not repeat. Leave it out with `layers`."
            )
    return chosen


def _named(everything: Mapping[str, Any], norms: Mapping[str, Any], name: Any) -> list[str]:
    if not isinstance(name, str):
        raise TypeError(
            f"`layers` must be None, a function, or names of layers. Received: {name!r}"
        )
    paths = [path for path, layer in everything.items() if name in (path, layer.name)]
    if found := [path for path in paths if path in norms]:
        return found
    if paths:
        kind = type(everything[paths[0]]).__name__
        raise ValueError(f"`layers` names {name!r}, which is a {kind}, not a BatchNormalization")
    nearest = _model_layers.listing(difflib.get_close_matches(name, norms, cutoff=0))
    raise ValueError(f"`layers` names {name!r}, which the model lacks. The nearest are {nearest}")


def _successor(old: Any, arguments: Mapping[str, Any], keeps_predictions: bool) -> BatchWhitening:
    if fixed := {"name", "axis"} & set(arguments):
        raise ValueError(f"Each new layer has the {min(fixed)} of the old, so it cannot be given")
    carried = {name: getattr(old, name) for name in _CARRIED}
    if arguments.get("recovery") == "coloring":
        carried["gamma_constraint"] = None  # It was meant for scales, not for a matrix.
    if keeps_predictions:
        carried.update(center=True, scale=True)
    layer = BatchWhitening(
        **{**carried, "dtype": old.dtype_policy, "trainable": old.trainable, **arguments}
    )
    if keeps_predictions and not (layer.center and layer.scale):
        raise ValueError("A coloring can keep the predictions only with `center` and `scale`")
    return layer


def _values(old: Any) -> list[NDArray[np.float64]]:
    """A BatchNormalization's γ, β, mean and variance."""
    ones = np.ones(old.moving_mean.shape)
    weights = [(old.gamma, 1), (old.beta, 0), (old.moving_mean, 0), (old.moving_variance, 1)]
    return [ones * (absent if w is None else _model_layers.to_numpy(w)) for w, absent in weights]


def _take_over(old: Any, layer: BatchWhitening) -> None:
    gamma, beta, mean, variance = _values(old)
    gamma = np.diag(gamma) if layer._colors else gamma
    for weight, before, value in ((layer.gamma, old.gamma, gamma), (layer.beta, old.beta, beta)):
        if weight is not None and before is not None:
            weight.assign(value)
            if layer.trainable and old.trainable:
                weight.trainable = before.trainable
    xp = namespace_of(mean)
    covariance = xp.diagonal_matrix(layer._groups.stack(xp, variance))
    statistics.store(layer, Moments(np.ones(()), mean, covariance))


def _match(old: Any, layer: Any) -> None:
    """Undo the whitening that the layer really applies, roundings included."""
    gamma, beta, old_mean, variance = _values(old)
    gain = gamma / np.sqrt(variance + old.epsilon)
    mean, whitening = (part.astype(np.float64) for part in layer._estimates())
    coloring, shift = matching_recovery(
        namespace_of(mean), layer._groups, mean, whitening, gain, beta - gain * old_mean
    )
    layer.gamma.assign(coloring)
    layer.beta.assign(shift)
