"""The norms that are compared with batch norm: their arguments, and what each starts from."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from bwref._arrays.checks import refuse
from bwref._batch.settings import DEFAULT_GROUP_SIZE, DEFAULT_METHOD
from bwref._tools import choosing, converting
from bwref._tools.adapter import ENDS, Adapter
from bwref._tools.comparison.runs import BASELINE
from bwref._tools.views import NormView


def checked_candidates(candidates: Any, selector: str) -> dict[str, dict[str, Any]]:
    """For each name, the arguments of `convert`, of which ``selector`` chooses the norms."""
    if candidates is None:
        return {f"{DEFAULT_METHOD}-{DEFAULT_GROUP_SIZE}": {}}
    if isinstance(candidates, str) and candidates == ENDS:
        return {ENDS: {selector: ENDS}}
    well_formed = isinstance(candidates, Mapping) and all(
        isinstance(name, str) and isinstance(each, Mapping) for name, each in candidates.items()
    )
    if not (well_formed and candidates) or BASELINE in candidates:
        allowed = "'ends', or a dict from names, other than 'bn', to dicts of `convert`'s arguments"
        raise refuse("candidates", candidates, allowed)
    return {name: dict(arguments) for name, arguments in candidates.items()}


def as_call(package: str, arguments: Mapping[str, Any], *, recalibrates: bool = False) -> str:
    """The call of the ``package``'s `convert` with these arguments, after `recalibrate` if asked.

    Data and functions have no short form, so their arguments' names stand for them.
    """

    def is_plain(value: Any) -> bool:
        parts = value if isinstance(value, list | tuple) and value else [value]
        return all(isinstance(part, str | int | float | None) for part in parts)

    shown = {
        name: repr(x) if x is None or (is_plain(x) and name != "data") else name
        for name, x in arguments.items()
    }
    given = ", ".join(["model", *(f"{name}={text}" for name, text in shown.items())])
    return (
        f"{package}.recalibrate(model, data)\n    " * recalibrates + f"{package}.convert({given})"
    )


def nothing_to_compare(name: str, selector: str) -> ValueError:
    return ValueError(
        f"There is nothing to compare: {name!r} would replace none of the model's norms, since "
        "`convert` leaves alone those that are frozen or come after dropout. Name them in "
        f"the candidate's `{selector}`."
    )


def trained_norms(adapter: Adapter, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The norms that `convert` would replace, if it must be given data to keep what they know.

    There are none if the model has not trained, or if the user has decided about ``data``.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `convert` itself will say which norms it leaves alone.
        chosen = choosing.choose(adapter, arguments.get(adapter.selector), keeps_predictions=False)
    # A norm without running statistics has nothing that `convert` could match.
    tracking = [x for x in chosen.values() if getattr(x, "running_mean", True) is not None]
    is_trained = any(_is_trained(adapter.view(norm)) for norm in tracking)
    return chosen if is_trained and "data" not in arguments else {}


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
