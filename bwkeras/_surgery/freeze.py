"""An inference model that needs nothing but Keras."""

import warnings
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import keras
from keras import layers

from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import find, require_usable, to_numpy
from bwkeras._inspect.norms import KerasNorm
from bwkeras._surgery import folding, graph, probing
from bwkeras._surgery.pointwise import can_merge_patches, map_of, patch_convolution, pointwise
from bwkeras._surgery.restoring import BatchNormPlanner, require_the_original_classes
from bwkeras.layers import BatchWhitening, PatchWhitening, Uout, Whitening
from bwkeras.layers._per_example import PerExampleWhitening
from bwref.internal import check_choice, checking, kernel_gain, listing, warn_of_growth

_OURS = (BatchWhitening, PatchWhitening, Uout, Whitening)


def freeze(
    model: keras.Model, *, to: str | None = None, data: Any = None, check: bool = True
) -> keras.Model:
    """A copy of a model for inference, made of stock Keras layers, that loads without bwkeras.

    At inference a whitening layer is the affine map ``y = W G (x − mean) + β``. That is folded
    into the Dense or convolution before it where this is exact: there is no activation between
    them, and nothing else reads that layer's output. Any other becomes pointwise layers.

    Args:
        model: A built Sequential or Functional model, which may contain others. It is not changed.
        to: ``"batch_norm"`` gives the architecture that the model had before `convert`.
        data: Inputs, as for `recalibrate`, of which a few are used for the check. By default they
            are made up.
        check: Whether to run both models, and refuse a copy that differs.

    Returns:
        The new model, not compiled.

    Raises:
        ValueError: If a layer cannot be written with stock layers, or its copy differs from it.

    What is folded:
        The layer before may be a Dense, or a plain, transposed or separable convolution. It may be
        a grouped or depthwise one if no whitening group spans two of its groups. Dropout, `Uout` or
        an identity may lie between. The folded layer keeps its name, unless the whitening layer was
        an output. Nothing is folded across the boundary of a nested model.

    What the rest becomes:
        - A diagonal map becomes a ``BatchNormalization``.
        - With one group, a trained coloring, a mask, or at most 16 features, the layer becomes one
          ``Dense``, or an ``EinsumDense`` if the features are not last.
        - Otherwise it becomes a small model that multiplies group by group.
        - `Uout` becomes an identity, and `Whitening` is frozen as `BatchWhitening` is.
        - `PatchWhitening` becomes a ``Normalization`` and a ``Conv2D``. That takes in a ``Conv2D``
          that directly follows and alone reads it, unless that one pads or has groups. After a
          padded `PatchWhitening` it must be 1 × 1, with strides of 1.

        These layers compute in float32 under mixed precision, and a ``Normalization`` before them
        subtracts a large mean. There is a warning if the result has over 10% more parameters than
        the model would have with batch normalization.

    Back to batch norm:
        With ``to="batch_norm"``, the layer before takes on the mixing of the features, and each
        `BatchWhitening` becomes a ``BatchNormalization`` that does the rest. It has the settings of
        the one that `convert` replaced, so the original model loads the weights and predicts the
        same. A layer that was built by hand hands on its own settings. A layer that cannot be
        folded is refused by name. All other layers stay as they are, including `Uout`,
        `Whitening` and `PatchWhitening`. A float32 layer that has not trained since `convert` gets
        its old weights back. Another's moving variances are estimates, which matters only in
        further training.

        If `convert` had to make a plain model of a subclass, such as a KerasHub backbone, the
        original cannot load the copy's weights file. That is refused unless ``check=False``.

    Limits:
        What is copied, the check and masks are as for `convert`. A `BatchWhitening` or `Uout` that
        the model calls with ``training=True`` is refused. One that only inherits that flag from an
        earlier call, as in Keras 3.16, is frozen with a warning. Instance, group and switchable
        whitening are refused, since no fixed map repeats them.

        Before 3.16, Keras on TensorFlow adds a bias along the last axis whenever the lengths allow
        it. Under those versions, features that are not last are never folded: they become an
        ``EinsumDense``, and a ``BatchNormalization`` that adds the bias. So freeze with the Keras
        that will serve the model, or an older one.

    Example:
        >>> stack = [keras.Input((8, 8, 3)), layers.Conv2D(16, 3), BatchWhitening(), layers.ReLU()]
        >>> [type(layer).__name__ for layer in freeze(keras.Sequential(stack)).layers]
        ['Conv2D', 'ReLU']
        >>> restored = freeze(keras.Sequential(stack), to="batch_norm")
        >>> [type(layer).__name__ for layer in restored.layers]
        ['Conv2D', 'BatchNormalization', 'ReLU']
    """
    require_usable(model)
    restores = to is not None and bool(check_choice("to", to, ["batch_norm"]))
    if own := find(model, PerExampleWhitening):
        raise ValueError(
            f"{listing(own)} whiten each example by a matrix of its own, which no stock layer "
            "repeats. Use `model.export`, which needs no `freeze`."
        )
    ours = find(model, BatchWhitening if restores else _OURS)
    graph.require_reachable(
        model,
        list(ours.values()),
        "Build that part with the Functional API, or use `model.export`, which needs no `freeze`.",
    )
    batch = None
    if data is not None:
        batch, _ = model_data.peek(model_data.batches(model, data, finite=False))
    _require_fixed_maps(model, ours)
    if restores and check:
        require_the_original_classes(ours.values())
    planner = BatchNormPlanner(model, ours) if restores else _StockPlanner(model)
    new, originals = graph.rebuild(model, planner.plan, keep_class=restores)
    graph.warn_if_masked(model, [x for x in ours.values() if isinstance(x, BatchWhitening)])

    if check and (reference := probing.reference(model, batch, ours.values())):
        copied = {twin: checking.Counterpart(old) for twin, old in originals.items()}
        if isinstance(planner, BatchNormPlanner):
            copied = {twin: old for twin, old in copied.items() if old.layer not in planner.between}
        reference.require_same(new, copied | planner.counterparts)
        training = [x for x in ours.values() if x in reference.training]
        if caught := [layer.name for layer in training if _minds_training(layer)]:
            warnings.warn(
                f"Keras hands an earlier layer's `training=True` on to {listing(caught)}, so in "
                "the old model they train even in `predict`. The frozen ones do not.",
                stacklevel=2,
            )
    warn_of_growth(_size_with_batch_norms(model, ours.values()), new.count_params())
    return new


def _require_fixed_maps(model: keras.Model, ours: Mapping[str, Any]) -> None:
    training = graph.always_training(model)
    for path, layer in ours.items():
        if not any(type(layer).call is kind.call for kind in _OURS):
            problem = f"is a {type(layer).__name__} with a `call` of its own"
        elif layer in training and _minds_training(layer):
            problem = "is called with `training=True`"
        else:
            continue
        raise ValueError(
            f"{path!r} {problem}, which no stock layer repeats. Use `model.export`, which "
            "needs no `freeze`."
        )


class _StockPlanner:
    """Chooses the stock layers for each call of ours, and remembers what each stands for."""

    def __init__(self, model: keras.Model) -> None:
        # Keras may hand one call's `training=True` on to later ones, so then any noise stays.
        self._noisy, self._masked = bool(graph.always_training(model)), graph.masked_layers(model)
        self.counterparts: dict[Any, checking.Counterpart] = {}
        # Cached, so that what is shared in the model stays shared.
        self._map_of = cache(map_of)
        self._folded, self._alone = cache(self._fold), cache(self._replace)

    def plan(self, calls: list[graph.LayerCall]) -> dict[graph.LayerCall, list[Any]]:
        changes: dict[graph.LayerCall, list[Any]] = {}
        folds: dict[graph.LayerCall, graph.LayerCall] = {}
        for call in (call for call in calls if isinstance(call.layer, _OURS)):
            source, between = folding.maker(call, noisy=self._noisy)
            # Of the stock layers, only a norm takes a `mask` and passes it on.
            given_mask = bool(call.node) and call.node.keywords.get("mask") is not None
            if (
                source
                and not (given_mask or isinstance(call.layer, Uout | PatchWhitening))
                and folding.can_fold(source.layer, self._map_of(call.layer))
            ):
                folds[source] = call
                # What lay between did nothing, and would now stand on the wrong side of the map.
                changes |= {each: [] for each in (*between, call)}
            else:
                changes[call] = self._alone(call.layer, given_mask)

        # A layer that is folded in several ways needs a name for each.
        taken = {call.layer.name for call in calls if call not in folds and changes.get(call) != []}
        names: dict[tuple[Any, Any], str] = {}
        for source, call in folds.items():
            pair = (source.layer, call.layer)
            if pair not in names:
                # An output is known by its layer's name, in losses and in exported files.
                names[pair] = _claim((call if call.is_output else source).layer.name, taken)
            changes[source] = [self._folded(*pair, names[pair])]
        return changes | self._merge_patches(calls, changes)

    def _merge_patches(
        self, calls: list[graph.LayerCall], changes: dict[graph.LayerCall, list[Any]]
    ) -> dict[graph.LayerCall, list[Any]]:
        """Further changes, which join each `PatchWhitening` to the convolution after it."""
        planned = {call: changes.get(call, [call.layer]) for call in calls}
        sources = {
            call: call.source
            for call in calls
            if call.source and can_merge_patches(call.source.layer, call.layer)
        }
        taken = {layer.name for call in calls if call not in sources for layer in planned[call]}

        @cache
        def merged(layer: Any, follower: Any) -> list[keras.Layer]:
            chain = patch_convolution(layer, _claim(follower.name, taken), follower)
            own = checking.Counterpart(follower, kernel_gain(to_numpy(follower.kernel)))
            # The follower may already stand for a whitening layer that was folded into it.
            self.counterparts[chain[-1]] = self.counterparts.get(follower, own)
            return chain

        merges: dict[graph.LayerCall, list[Any]] = {}
        for call, source in sources.items():
            merges |= {source: [], call: merged(source.layer, *planned[call])}
        return merges

    def _fold(self, source: Any, layer: Any, name: str) -> keras.Layer:
        mapping = self._map_of(layer)
        new = folding.folded(source, mapping, name)
        self.counterparts[new] = checking.Counterpart(layer, mapping.affine.gain())
        return new

    def _replace(self, layer: Any, given_mask: bool) -> list[keras.Layer]:
        gain = 0.0
        if isinstance(layer, Uout):
            chain = [layers.Identity(name=layer.name, dtype=layer.dtype_policy)]
        elif isinstance(layer, PatchWhitening):
            chain = patch_convolution(layer, layer.name)
            gain = kernel_gain(layer.get_weights()[1])  # A GPU's convolution may round to TF32.
        else:
            chain = pointwise(
                self._map_of(layer), masked=layer in self._masked, given_mask=given_mask
            )
        self.counterparts[chain[-1]] = checking.Counterpart(layer, gain)
        return chain


def _minds_training(layer: Any) -> bool:
    """Whether its output depends on ``training``."""
    return isinstance(layer, Uout) or (isinstance(layer, BatchWhitening) and layer.trainable)


def _size_with_batch_norms(model: keras.Model, ours: Collection[Any]) -> int:
    """The number of parameters, with a variance for each feature in place of the matrices."""
    groups = [KerasNorm(x).groups for x in ours if isinstance(x, BatchWhitening) and x.built]
    return int(model.count_params() - sum(g.count * g.size**2 - g.features for g in groups))


def _claim(name: str, taken: set[str]) -> str:
    """A name like this one that is not taken yet, and from now on is."""
    while name in taken:
        name += "_folded"
    taken.add(name)
    return name
