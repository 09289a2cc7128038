"""What each candidate starts from, so that none has to learn again what the model knows."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from bwref._tools import choosing, converting
from bwref._tools.adapter import Adapter
from bwref._tools.views import NormView


def replaces_trained_norms(adapter: Adapter, arguments: Mapping[str, Any]) -> bool:
    """Whether `convert` with these arguments would lose something, unless it is given data."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `convert` itself will say which norms it leaves alone.
        chosen = choosing.choose(adapter, arguments.get(adapter.selector), keeps_predictions=False)
    # A norm without running statistics has nothing that `convert` could match.
    tracking = [x for x in chosen.values() if getattr(x, "running_mean", True) is not None]
    return any(_is_trained(adapter.view(norm)) for norm in tracking)


def _is_trained(norm: NormView) -> bool:
    """A call to check the shapes moves the statistics too, but leaves the scales all alike."""
    learned = [norm.read(x) for x in (norm.variables.weight, norm.variables.bias) if x is not None]
    has_learned = any(np.ptp(each) > 0 for each in learned)
    return bool(norm.mean().any()) and (has_learned or not learned)


def notes_on_starts(trained: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Sentences on the candidates that replace trained norms, given with their arguments."""

    def keeps_predictions(arguments: Mapping[str, Any]) -> bool:
        to, data = arguments.get("to", "batch"), arguments["data"]
        return converting.colors(converting.with_recovery(to, data, arguments))

    return [
        f"The model is trained, so {name} was converted with `data` after `recalibrate`, and "
        "started from the same predictions."
        if keeps_predictions(arguments)
        else f"The model is trained, and the arguments of {name} do not keep its predictions, so "
        "that candidate started from worse ones."
        for name, arguments in trained.items()
    ]
