"""What is compared with batch norm: how each model is made, and what it starts from."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.checks import refuse
from bwref._batch.settings import DEFAULT_GROUP_SIZE, DEFAULT_METHOD
from bwref._tools import choosing, converting
from bwref._tools.adapter import ENDS, Adapter
from bwref._tools.comparison.runs import BASELINE
from bwref._tools.views import NormView

DEFAULT_CANDIDATES: Mapping[str, Any] = {f"{DEFAULT_METHOD}-{DEFAULT_GROUP_SIZE}": {}}

Build = Callable[[], Any]
"""A user's function that returns a new model."""


class Candidates(NamedTuple):
    """What is compared with the baseline, by name."""

    names: list[str]  # in the user's order
    conversions: dict[str, dict[str, Any]]  # the arguments of `convert`
    builds: dict[str, Build]

    def calls(self, package: str, trained: Mapping[str, Any]) -> dict[str, str]:
        """The code that makes each one. ``trained`` has the arguments that got ``data``."""
        named = {name: getattr(build, "__name__", "") for name, build in self.builds.items()}
        return {name: f"{each}()" for name, each in named.items() if each.isidentifier()} | {
            name: _as_call(package, arguments, recalibrates=name in trained)
            for name, arguments in {**self.conversions, **trained}.items()
        }


def is_build(value: Any, model_class: type) -> bool:
    """A model can be called too, and a class of models can be a function that builds one."""
    return callable(value) and not isinstance(value, model_class)


def built(build: Build, name: str, model_class: type) -> Any:
    """What the function for the norm ``name`` returns, which must be a model."""
    if not isinstance(model := build(), model_class):
        raise TypeError(
            f"The function for {name!r} must return a {model_class.__name__}. "
            f"Received: {type(model).__name__}"
        )
    return model


def checked_candidates(candidates: Any, selector: str, model_class: type) -> Candidates:
    """``selector`` is the argument of `convert` that chooses the norms."""
    if candidates is None:
        candidates = DEFAULT_CANDIDATES
    elif isinstance(candidates, str) and candidates == ENDS:
        candidates = {ENDS: {selector: ENDS}}
    well_formed = isinstance(candidates, Mapping) and all(
        isinstance(name, str) and (isinstance(each, Mapping) or is_build(each, model_class))
        for name, each in candidates.items()
    )
    if not (well_formed and candidates) or BASELINE in candidates:
        allowed = (
            "'ends', or a dict from names, other than 'bn', to dicts of `convert`'s arguments or "
            "to functions that build a model"
        )
        raise refuse("candidates", candidates, allowed)
    conversions = {name: dict(x) for name, x in candidates.items() if isinstance(x, Mapping)}
    builds = {name: x for name, x in candidates.items() if name not in conversions}
    return Candidates(list(candidates), conversions, builds)


def require_distinct(
    norms: Mapping[str, Sequence[NormView]], train_alike: Callable[[str, str], bool]
) -> None:
    """Refuse two models whose ``norms`` differ only in averaging, which `recalibrate` undoes.

    ``train_alike`` finds whether two do, and is asked only if their norms suggest it.
    """

    def for_training(name: str) -> list[Any]:
        return [replace(x.settings, estimate="covariance", momentum=0) for x in norms[name]]

    def for_averaging(name: str) -> list[Any]:
        return [(x.settings.estimate, x.layer.momentum) for x in norms[name]]

    for pair in itertools.combinations(norms, 2):
        training, averaging = (list(map(each, pair)) for each in (for_training, for_averaging))
        if training[0] == training[1] and averaging[0] != averaging[1] and train_alike(*pair):
            raise ValueError(
                "{!r} and {!r} differ only in `estimate` or `momentum`, so with recalibrated "
                "statistics they would get the very same scores. Pass `recalibrate=False`, to "
                "score the moving statistics as they are.".format(*pair)
            )


def _as_call(package: str, arguments: Mapping[str, Any], *, recalibrates: bool) -> str:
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
