"""Running a module and its copy side by side, to find the first replacement that differs.

Each replacement is compared with the original, and then hands on the original's output. So rounding
errors never add up, and a difference shows where it is caused.
"""

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bwref._arrays.torch_private import tree_leaves
from bwref.torch._surgery.data import Call
from bwref.torch._surgery.tree import label
from bwref.torch._surgery.watching import at_inference, watching

_TOLERANCE = 1e-3
"""Of the largest output. Half precision gets a few of its roundings instead."""


class Counterpart(NamedTuple):
    """The module whose output a new one must repeat."""

    path: str
    module: nn.Module
    gain: float
    """How much the new one may magnify the rounding of that module's input."""


def require_same(
    old: nn.Module, new: nn.Module, counterparts: Mapping[nn.Module, Counterpart], call: Call
) -> None:
    """Refuse ``new`` unless each replacement, and the whole, gives what ``old`` does."""
    errors: dict[Any, deque[float]] = defaultdict(deque)
    outputs: dict[Any, deque[Tensor]] = defaultdict(deque)

    def note(module: nn.Module, input: Tensor, mask: Any = None) -> None:
        errors[module].append(_rounding(input) * _largest(input))

    originals = [each.module for each in counterparts.values()]
    with (
        at_inference(old),
        watching(originals, before=note, after=lambda m, y: outputs[m].append(y.clone())),
    ):
        expected = call.of(old)

    def compare(module: nn.Module, actual: Tensor) -> Tensor:
        path, original, gain = counterparts[module]
        if not outputs[original]:
            raise _refusal(label(path, original), "which the copy calls more often")
        wanted = outputs[original].popleft()
        if how := _difference(actual, wanted, 8 * gain * errors[original].popleft()):
            raise _refusal(label(path, original), how)
        return wanted

    with at_inference(new), watching(counterparts, after=compare):
        actual = call.of(new, "The copy")
    for path, original, _ in counterparts.values():
        if outputs[original]:
            raise _refusal(label(path, original), "which the copy calls less often")
    if not (how := _first_difference(actual, expected)):
        return
    with at_inference(old):
        random = _first_difference(call.of(old), expected)
    if not random:
        raise _refusal("its output", how)
    warnings.warn(
        "The copy's output was not checked, since the original gives another on every call.",
        stacklevel=3,
    )


def _refusal(where: str, how: str) -> ValueError:
    return ValueError(
        f"The copy would predict otherwise: it first differs at {where}, {how}. Pass "
        "`check=False` to get it all the same."
    )


def _first_difference(actual: Any, expected: Any) -> str | None:
    ours, theirs = ([x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (actual, expected))
    if len(ours) != len(theirs):
        return "which has other parts"
    return next(filter(None, map(_difference, ours, theirs)), None)


def _difference(actual: Tensor, expected: Tensor, slack: float = 0) -> str | None:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return "whose output has another shape or dtype"
    scale, finite = _largest(expected), expected.isfinite()  # The copy need not fail as well.
    errors = (actual[finite].float() - expected[finite].float()).abs().nan_to_num(math.inf)
    error = float(errors.max()) if errors.numel() else 0.0
    rounding = _rounding(expected)
    allowed = max(_TOLERANCE, 4 * rounding) * scale + slack if rounding else 0
    return f"by {error:.3g} in outputs of up to {scale:.3g}" if error > allowed else None


def _rounding(x: Tensor) -> float:
    if not x.is_floating_point():
        return 0.0
    # A GPU's convolutions round to TF32 by default.
    return float(max(torch.finfo(x.dtype).eps, 2**-10 if x.is_cuda else 0))


def _largest(x: Tensor) -> float:
    return float(x.float().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0
