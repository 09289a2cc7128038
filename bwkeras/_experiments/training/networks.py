"""The classifiers by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras

from bwkeras import models
from bwkeras._experiments.catalog import WIDTHS
from bwkeras._experiments.training.norms import NormSpec


@dataclass(frozen=True)
class Network:
    model: str = "mlp"
    width: int = WIDTHS["mlp"]
    placement: str = "A"

    def build(
        self,
        shape: Sequence[int],
        num_classes: int,
        norm: NormSpec,
        scaling: keras.Layer,
        seed: int,
        *,
        whitening: Callable[..., keras.Layer] | None = None,
        synchronized: bool = False,
    ) -> keras.Model:
        """As in the paper, the MLP's norms have no scale and shift.

        `whitening` is a class to use in place of `BatchWhitening`.
        """
        options: dict[str, Any] = {"synchronized": synchronized, "whitening": whitening}
        common: dict[str, Any] = {"width": self.width, "preprocessing": scaling, "seed": seed}
        if self.model == "mlp":
            return models.mlp(shape, num_classes, partial(norm.layer, **options), **common)
        layer = partial(norm.layer, "scale_shift", **options)
        if self.model == "vgg":
            return models.vgg(shape, num_classes, layer, **common)
        return models.resnet(
            shape,
            num_classes,
            None if norm.method == "bn" else layer,
            depth=int(self.model.removeprefix("resnet")),
            placement=self.placement,
            other_norm=partial(NormSpec.parse("bn").layer, "scale_shift", **options),
            **common,
        )
