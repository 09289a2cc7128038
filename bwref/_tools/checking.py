"""Running a model and its copy side by side, to find the first layer at which they differ.

Each layer of the copy is compared with its counterpart, and then hands on the counterpart's output.
So rounding errors never add up, and a difference shows in the layer that causes it.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.checks import listing
from bwref._tools.views import Values

EXAMPLES = 4
"""How many examples are enough for a check."""

_TOLERANCE = 1e-3
"""Of the largest output. Half precision gets a few of its roundings instead."""

TF32_ROUNDING = 2.0**-10
"""What a GPU may round the factors of a float32 product to."""

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def rounding(dtype: Any) -> float:
    """The machine epsilon of any framework's floating-point dtype, and 0 for another dtype."""
    bits = _MANTISSA_BITS.get(str(getattr(dtype, "name", dtype)).removeprefix("torch."))
    return 0.0 if bits is None else 2.0**-bits


class Snapshot(NamedTuple):
    """A copy of a tensor that a layer took or gave."""

    values: Values
    rounding: float
    unmasked: Any = True  # where no mask hides it from the later layers; it broadcasts


AfterCall = Callable[[Any, Snapshot | None, list[Snapshot]], list[Values] | None]
"""Is shown a layer, its first input and its outputs. What it returns replaces those outputs."""


class Counterpart(NamedTuple):
    """The old layer whose output a new layer must repeat."""

    layer: Any
    gain: float | None = None
    """None for a plain copy. For a replacement, how much it may magnify the rounding of the old
    layer's input. Infinite for one that is meant to compute something else."""


class _RecordedCall(NamedTuple):
    outputs: list[Values]
    input_error: float  # the largest rounding error of its first input


class Reference(ABC):
    """What a model and its layers give on one batch. ``names`` has the layers to record."""

    def __init__(self, model: Any, names: Mapping[Any, str]) -> None:
        self.model, self._names = model, names
        self._calls: dict[Any, list[_RecordedCall]] = defaultdict(list)

        def record(layer: Any, first: Snapshot | None, outputs: list[Snapshot]) -> None:
            error = first.rounding * _largest(first.values) if first else 0.0
            self._calls[layer].append(_RecordedCall([y.values for y in outputs], error))

        self.run(model, names, record)

    @abstractmethod
    def run(self, model: Any, layers: Collection[Any], after_call: AfterCall) -> None:
        """Run the old model or a copy on the batch, at inference, and leave no trace on it.

        ``after_call`` follows each call of ``layers``, and last the call of the model.
        """

    def has_masks(self) -> bool:
        """Whether a mask may hide some positions of an output from the later layers."""
        return False

    def require_same(self, new: Any, counterparts: Mapping[Any, Counterpart]) -> None:
        """Refuse ``new`` unless these layers of it, and the whole, give what the old ones did."""
        old, differences = self.model, self._differences(new, counterparts)
        keeps_predictions = all(each.gain != math.inf for each in counterparts.values())
        if not differences and keeps_predictions and self.has_masks():
            # What a mask hides may differ, as long as that never reaches the output.
            found = self._differences(new, counterparts, own_padding=True)
            cause = ", through masked positions, where whitening puts beta"
            differences = {layer: how + cause for layer, how in found.items() if old in found}
        if not differences:
            return

        random = self._differences(old, {layer: Counterpart(layer) for layer in self._names})
        for layer, how in differences.items():
            if layer not in random:
                where = "its output"
                if layer in self._names:
                    where = f"the layer {self._names[layer]!r} ({type(layer).__name__})"
                raise ValueError(
                    f"The copy would predict otherwise: it first differs at {where}, {how}. Pass "
                    "`check=False` to get it all the same."
                )
        names = [self._names.get(layer, "the model's output") for layer in differences]
        warnings.warn(
            f"The copies of {listing(names)} were not checked, since the originals give another "
            "output on every call.",
            stacklevel=3,
        )

    def _differences(
        self, model: Any, counterparts: Mapping[Any, Counterpart], *, own_padding: bool = False
    ) -> dict[Any, str]:
        """The old layers that are not repeated, in the order of their calls, and by how much.

        With ``own_padding``, masked positions keep the copy's own values, and what those change is
        handed on, to see whether it reaches the output.
        """
        differences: dict[Any, str] = {}

        def compare(layer: Any, _: Any, outputs: list[Snapshot]) -> list[Values] | None:
            old, gain = counterparts.get(layer, Counterpart(self.model))
            if not self._calls[old]:  # It ran traced, where nothing can be read.
                return None
            shapes = [y.values.shape for y in outputs]
            calls = [call for call in self._calls[old] if [y.shape for y in call.outputs] == shapes]
            if not calls:
                differences.setdefault(old, "whose output has another shape")
                return None
            # The calls of a shared layer may come in another order, so the nearest one counts.
            if len(calls) > 1:
                calls.sort(key=lambda call: sum(map(_distance, outputs, call.outputs)))
            call = calls[0]
            if gain != math.inf and (how := _excess(outputs, call, gain or 0)):
                differences.setdefault(old, how)

            differs = old in differences
            if (gain is None and not differs) or (own_padding and differs):
                return None
            if not own_padding:
                return call.outputs
            pairs = zip(outputs, call.outputs, strict=True)
            return [np.where(own.unmasked, expected, own.values) for own, expected in pairs]

        self.run(model, counterparts, compare)
        return differences


def _excess(outputs: list[Snapshot], call: _RecordedCall, gain: float) -> str | None:
    """By how much the outputs differ, if that is more than rounding explains."""
    for actual, expected in zip(outputs, call.outputs, strict=True):
        error, scale = _distance(actual, expected), _largest(expected)
        allowed = max(_TOLERANCE, 4 * actual.rounding) * scale if actual.rounding else 0.0
        if error > allowed + 8 * gain * call.input_error:
            return f"by {error:.3g} in outputs of up to {scale:.3g}"
    return None


def _distance(output: Snapshot, expected: Values) -> float:
    compared = np.broadcast_to(output.unmasked, expected.shape)
    if expected.dtype.kind != "f":
        return float(not np.array_equal(output.values[compared], expected[compared]))
    compared = compared & np.isfinite(expected)  # Where the old model fails, the copy need not.
    error = float(np.abs(output.values[compared] - expected[compared]).max(initial=0))
    return math.inf if math.isnan(error) else error


def _largest(values: Values) -> float:
    if values.dtype.kind != "f":
        return 1.0
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
