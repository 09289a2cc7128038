"""From BatchNormalization to BatchWhitening, in a trained model."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras

from bwkeras._inspect import data as model_data
from bwkeras._inspect.norms import KerasNorm
from bwkeras._surgery import graph, probing, restoring
from bwkeras._surgery.adapter import KerasAdapter, with_progress
from bwkeras._surgery.copying import is_stock
from bwkeras.layers import BatchWhitening, GroupWhitening, InstanceWhitening, SwitchableWhitening
from bwref.internal import (
    Affine,
    checking,
    choosing,
    converting,
    listing,
    namespace_of,
    scaling_weight,
    weights_of,
)

_KINDS = {
    "batch": BatchWhitening,
    "instance": InstanceWhitening,
    "group": GroupWhitening,
    "switchable": SwitchableWhitening,
}
_CARRIED = (
    *("name", "axis", "epsilon", "center", "scale", "synchronized"),
    *("beta_initializer", "beta_regularizer", "beta_constraint", "activity_regularizer"),
    *("gamma_initializer", "gamma_regularizer", "gamma_constraint"),
)


def convert(
    model: keras.Model,
    layers: Iterable[str] | Callable[[Any], bool] | None = None,
    *,
    to: str = "batch",
    data: Any = None,
    batch_size: int | None = None,
    verbose: bool = True,
    check: bool = True,
    **layer_arguments: Any,
) -> keras.Model:
    """A copy of a model with `BatchWhitening` in place of ``BatchNormalization``.

    Each new layer takes over the old one's name, axis, ε, γ, β, regularizers, dtype and
    ``trainable``. Its momentum is ``"auto"``, unless the old one's is 1. Every other variable is
    copied, and the original is not changed.

    With ``data``, **the predictions stay the same**, so fine-tuning starts from the model's
    accuracy. The new layers then have ``recovery="group_coloring"``, or ``"coloring"`` if that is
    given, which starts as ``diag(γ / √(σ² + ε)) G⁻¹``. Without ``data``, or with
    ``recovery="scale_shift"``, ``center=False`` or ``scale=False``, the copy computes another
    function, and needs training.

    Args:
        model: A built Sequential or Functional model, which may contain others.
        layers: Which ``BatchNormalization`` layers to replace: a list of names or paths
            (``"backbone/norm"``), ``"ends"`` for the first and the last, or a function from such a
            layer to whether it is chosen. None means all but those that whitening would damage,
            which a warning names. These are the frozen ones, unless the predictions are kept, and
            those that follow dropout with no weights in between, or only one dense layer.
        to: ``"batch"``, or ``"instance"``, ``"group"`` or ``"switchable"`` for that whitening. Only
            the first can keep the predictions.
        data: Inputs, as for `recalibrate`, to set the new layers' moving statistics from. Without
            it they start from the old layers' means and variances, with no correlations.
        batch_size: The batch size that the copy will train on, which the shrinkage of ``data``'s
            statistics depends on. Without it, 32 is assumed. Where the predictions stay, the
            shrinkage is then fixed at its value for 32, so that training starts from them on
            batches of any size.
        verbose: Whether to show a progress bar over ``data``.
        check: Whether to run both models, and refuse a copy that differs where it should not.
        **layer_arguments: For the new layers. They override what is taken over.

    Returns:
        The new model, not compiled.

    What is copied:
        Every variable is copied as it is, including LoRA's factors, quantized weights, seeds and an
        RNN's state. So are vocabularies, and attributes that hold numbers, text or arrays. A
        warning names what the copy lacks, such as the methods of a subclass. A weight that is tied
        between two layers, or that a ``Lambda`` or an operation reads directly, is refused. So is
        a KerasHub task with a ``preprocessor``, here and in every other tool.

    The check:
        Where the predictions are to stay, both models run on four examples, which come from
        ``data`` or are made up. A layer that differs by more than 1e-3 of its largest output, or by
        a few roundings in half precision, is refused by name. Otherwise the layers that are not
        replaced are checked, if some are custom ones. A warning says if no check was possible.

    Keeping the predictions:
        The new layers always have ``center`` and ``scale``, and drop any ``gamma_constraint``. A
        norm that the model calls with ``training=True`` gets ``method="bn"`` and a warning, since
        no whitening equals it on every batch. Keras 3.16 hands one call's ``training=True`` on to
        later layers that are given none, so the same goes for those.

    Masks:
        `BatchWhitening` puts β at masked positions and stock layers do not, so a conversion that
        keeps the predictions warns if a mask reaches it. The copy is refused if those values reach
        the output, as through ``Flatten``.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(100, 4)).astype("float32")
        >>> stack = [keras.Input((4,)), keras.layers.Dense(8), keras.layers.BatchNormalization()]
        >>> model = keras.Sequential(stack)
        >>> new = convert(model, data=x, method="zca", verbose=False)
        >>> type(new.layers[-1]).__name__
        'BatchWhitening'
        >>> np.allclose(new.predict(x, verbose=0), model.predict(x, verbose=0), atol=1e-4)
        True
    """
    adapter, batch_size = KerasAdapter(model), converting.checked_batch_size(batch_size)
    layer_arguments = converting.with_recovery(to, data, layer_arguments)
    keeps_predictions = data is not None and converting.colors(layer_arguments)
    chosen = choosing.choose(adapter, layers, keeps_predictions=keeps_predictions)
    graph.require_reachable(
        model,
        list(chosen.values()),
        f"Leave them out with `layers`. {choosing.ADVICE_TO_BUILD}",
    )
    batch, stream = None, None
    if data is not None:
        batch, stream = model_data.peek(model_data.batches(model, data))
    # Even if the predictions are to change, a custom layer's copy can be checked.
    has_custom_layers = not all(is_stock(type(layer)) for layer in graph.leaf_layers(model))
    needs_reference = keeps_predictions or (check and has_custom_layers)
    reference = probing.reference(model, batch) if needs_reference else None
    # No whitening equals a norm that goes by each batch's statistics even at inference.
    training = reference.training if reference and keeps_predictions else ()
    by_batch = [path for path, old in chosen.items() if old in training and old.trainable]

    successors, lost_classes = {}, graph.classes_lost_from_files(model)
    for path, old in chosen.items():
        as_it_is = {"method": "bn", "epsilon": old.epsilon} if path in by_batch else {}
        arguments = layer_arguments | as_it_is
        if to == "batch":
            arguments = {"replaced_norm": restoring.notes_on(old, lost_classes), **arguments}
        successors[old] = _successor(_KINDS[to], old, arguments, keeps_predictions)

    def plan(calls: list[graph.LayerCall]) -> dict[graph.LayerCall, list[Any]]:
        return {call: [successors[call.layer]] for call in calls if call.layer in successors}

    new, originals = graph.rebuild(model, plan, keep_class=True)
    for old, layer in successors.items():
        _take_over(old, layer)

    olds = {path: old for path, old in chosen.items() if path not in by_batch}
    if stream and olds and _has_statistics(_KINDS[to]):
        news = {path: successors[old] for path, old in olds.items()}
        batches = with_progress(stream, verbose)
        if keeps_predictions:
            converting.learn_statistics(adapter, olds, batches, batch_size, news)
        else:
            converting.learn_statistics(KerasAdapter(new), news, batches, batch_size)
    if keeps_predictions:
        graph.warn_if_masked(model, successors)
    if reference and check:
        counterparts = {twin: checking.Counterpart(old) for twin, old in originals.items()}
        for old, layer in successors.items():
            gain = Affine.of(KerasNorm(old)).gain() if keeps_predictions else math.inf
            counterparts[layer] = checking.Counterpart(old, gain)
        reference.require_same(new, counterparts)

    if by_batch:
        warnings.warn(
            f"`training=True` reaches {listing(by_batch)} even at inference, from their own call "
            "or an earlier layer's. To keep the predictions they have method='bn', and do not "
            "whiten.",
            stacklevel=2,
        )
    if paths := [path for path, old in chosen.items() if getattr(old, "renorm", False)]:
        warnings.warn(f"Whitening has no `renorm`, so {listing(paths)} lose it.", stacklevel=2)
    return new


def _has_statistics(kind: Any) -> bool:
    return kind in (BatchWhitening, SwitchableWhitening)


def _successor(kind: Any, old: Any, arguments: Mapping[str, Any], keeps_predictions: bool) -> Any:
    """An unbuilt layer with the settings of ``old``, but for ``arguments``."""
    if fixed := {"name", "axis"} & set(arguments):
        raise ValueError(f"Each new layer has the {min(fixed)} of the old, so it cannot be given")
    carried = {name: getattr(old, name) for name in _CARRIED}
    if not _has_statistics(kind):
        del carried["synchronized"]
    elif old.momentum == 1:  # That is a way to freeze the statistics.
        carried["momentum"] = 1
    if converting.colors(arguments):
        carried["gamma_constraint"] = None  # It was meant for scales, not for a matrix.
    if keeps_predictions:
        carried.update(center=True, scale=True)
    layer = kind(**{**carried, "dtype": old.dtype_policy, "trainable": old.trainable, **arguments})
    if keeps_predictions and not (layer.center and layer.scale):
        raise ValueError("A coloring can keep the predictions only with `center` and `scale`")
    return layer


def _take_over(old: Any, new: Any) -> None:
    """Give ``new`` the weights and the statistics of ``old``, where both have them."""
    for name in ("gamma", "beta"):
        before, weight = getattr(old, name), getattr(new, name)
        if weight is not None and before is not None:
            values = KerasNorm(old).read(before)
            weight.assign(scaling_weight(namespace_of(values), values, tuple(weight.shape)))
            if new.trainable and old.trainable:
                weight.trainable = before.trainable
    if isinstance(new, BatchWhitening):
        new.replaced_weights = weights_of(KerasNorm(old))
    if _has_statistics(type(new)):
        converting.start_uncorrelated(KerasNorm(old), KerasNorm(new))
