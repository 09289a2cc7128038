"""From BatchWhitening back to the BatchNormalization that `convert` replaced."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import keras

from bwkeras._inspect.norms import KerasNorm
from bwkeras._surgery import folding, graph
from bwkeras._surgery.pointwise import LayerMap, map_of
from bwref.internal import checking, gets_weights_back, mixing_once_trained, split_into

_REMEMBERED = (
    *("epsilon", "momentum", "center", "scale", "synchronized", "gamma_constraint"),
    *("moving_mean_initializer", "moving_variance_initializer"),
)
_RENORM = ("renorm", "renorm_clipping", "renorm_momentum")
_LOST_CLASSES = "lost_classes"
_SHARED = (
    *("name", "axis", "trainable", *_REMEMBERED),
    *("beta_regularizer", "gamma_regularizer", "activity_regularizer"),
    *("beta_constraint", "beta_initializer", "gamma_initializer"),
)


def notes_on(old: Any, lost_classes: Sequence[str]) -> dict[str, Any]:
    """What a whitening layer must remember of the batch norm that it replaces, and of its model."""
    config = keras.layers.BatchNormalization.get_config(old)
    notes = {name: getattr(old, name) for name in _REMEMBERED}
    notes |= {name: config[name] for name in _RENORM if config.get("renorm")}
    return notes | ({_LOST_CLASSES: ", ".join(lost_classes)} if lost_classes else {})


def require_the_original_classes(ours: Iterable[Any]) -> None:
    for layer in ours:
        if lost := (layer.replaced_norm or {}).get(_LOST_CLASSES):
            raise ValueError(
                f"`convert` made a plain model of {lost}, so the original could not load this "
                "copy's weights file. Pass `check=False` to get the copy all the same. Its layers "
                "have the original's names, for `get_weights` and `set_weights` layer by layer."
            )


class BatchNormPlanner:
    """Puts a batch norm in the place of each of ``ours``, and changes only the kernel before it.

    Attributes:
        counterparts: For each batch norm, the layer that it must repeat.
        between: The idle layers before those, whose outputs change with the kernels.
    """

    def __init__(self, model: keras.Model, ours: Mapping[str, Any]) -> None:
        graph.require_untied(graph.leaf_layers(model))
        self._paths = {layer: path for path, layer in ours.items()}
        self._noisy = bool(graph.always_training(model))
        self.counterparts: dict[Any, checking.Counterpart] = {}
        self.between: set[Any] = set()
        self._unchanged: set[Any] = set()  # the norms that get their old weights back
        # For each layer, the norms that its calls are folded with. None stands for any other call.
        self._partners: dict[Any, set[Any]] = defaultdict(set)
        # Cached, so that what is shared in the model stays shared.
        self._parts, self._folded = cache(self._split), cache(self._fold)

    def plan(self, calls: list[graph.LayerCall]) -> dict[graph.LayerCall, list[Any]]:
        changes: dict[graph.LayerCall, list[Any]] = {}
        folds: dict[graph.LayerCall, Any] = {}
        for call in (call for call in calls if call.layer in self._paths):
            standard, mixing = self._parts(call.layer)
            changes[call] = [standard]
            if mixing is None:
                continue
            source, between = folding.maker(call, noisy=self._noisy)
            if source is None:
                raise self._refusal(call.layer, "no layer's output goes to it alone")
            if not folding.can_fold(source.layer, mixing):
                kind = type(source.layer).__name__
                raise self._refusal(call.layer, f"it cannot go into {source.layer.name!r} ({kind})")
            folds[source] = call.layer
            if call.layer not in self._unchanged:
                changes[source] = [self._folded(source.layer, call.layer)]
                self.between.update(each.layer for each in between)

        for call in calls:
            partners = self._partners[call.layer]
            partners.add(folds.get(call))
            if len(partners) > 1:
                norm = next(layer for layer in self._paths if layer in partners)
                raise self._refusal(norm, f"{call.layer.name!r} is also used without it")
        return changes

    def _split(self, layer: Any) -> tuple[keras.Layer, LayerMap | None]:
        """The batch norm for ``layer``, and the map that must come before it, if any."""
        settings = {name: getattr(layer, name) for name in _SHARED}
        if layer.momentum == "auto":
            del settings["momentum"]
        settings.update(layer.replaced_norm or {})
        settings.pop(_LOST_CLASSES, None)
        standard = keras.layers.BatchNormalization(**settings, dtype=layer.dtype_policy)
        standard.build_from_config(layer.get_build_config())
        for name in ("gamma", "beta"):
            if (own := getattr(standard, name)) is not None and getattr(layer, name) is not None:
                own.trainable = getattr(layer, name).trainable
        whole, view, weights = map_of(layer), KerasNorm(standard), layer.replaced_weights
        if weights is not None and gets_weights_back(view, weights, KerasNorm(layer)):
            self._unchanged.add(layer)
            mixing = mixing_once_trained(KerasNorm(layer))
        else:
            mixing = split_into(view, KerasNorm(layer))
        self.counterparts[standard] = checking.Counterpart(layer, whole.affine.gain())
        return standard, None if mixing is None else whole._replace(affine=mixing)

    def _fold(self, source: Any, layer: Any) -> keras.Layer:
        mixing = self._parts(layer)[1]
        assert mixing is not None
        return folding.folded(source, mixing, source.name, use_bias=source.use_bias)

    def _refusal(self, layer: Any, reason: str) -> ValueError:
        return ValueError(
            f"{self._paths[layer]!r} cannot become a BatchNormalization. Its matrix must be folded "
            "into a Dense or convolution before it, with no activation and no groups that cut "
            f"through its own, but {reason}. Leave it out of `convert`, or freeze without `to`."
        )
