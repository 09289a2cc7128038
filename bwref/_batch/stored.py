"""The one rule for stored weights, in every framework.

Weights record the settings that give them their meaning, where their shapes do not show those. A
layer that was built otherwise refuses them, and names the arguments to pass.
"""

from collections.abc import Mapping
from typing import Any

from bwref._matrices.methods import METHODS

METHODS_OF_VERSION_0_1 = ("bn", "pca", "zca", "cholesky", "itn")
"""That version's weights name no method, so they can only have been trained with one of these."""


def meaning(method: str, iterations: int) -> dict[str, Any]:
    """What the weights of a layer with this method record. Only ItN has iterations."""
    return {
        "method": method,
        **({"iterations": iterations} if method in ("itn", "itn-cor") else {}),
    }


def require_same(own: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Refuse weights whose ``stored`` settings are not the layer's ``own``.

    A setting that an older format did not record is missing from ``stored``, and is not judged.
    """
    if "method" in own and "method" not in stored and own["method"] not in METHODS_OF_VERSION_0_1:
        raise ValueError(
            "These weights name no method, so they are taken for those of version 0.1, which had "
            f"no {own['method']!r}. Build the layer with the method that they were trained with: "
            "the default was `method='itn'`."
        )
    if all(stored.get(name, value) == value for name, value in own.items()):
        return
    needed = {name: value for name, value in stored.items() if own.get(name) != value}
    had = {name: own[name] for name in needed if name in own}
    unknown = "method" in needed and needed["method"] not in METHODS
    raise ValueError(
        f"These weights were saved with other settings than this layer's {_arguments(had)}, and "
        f"would give other predictions. Build the layer with {_arguments(needed)}"
        f"{', after calling `bwref.register_method` for it' if unknown else ''}."
    )


def _arguments(settings: Mapping[str, Any]) -> str:
    return f"`{', '.join(f'{name}={value!r}' for name, value in settings.items())}`"
