"""The settings of a fit, checked once for the function, the estimator and the layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bwref._arrays.checks import check_count, check_number, is_integer, refuse
from bwref._matrices.methods import canonical_name

LEDOIT_WOLF = "ledoit-wolf"


@dataclass(frozen=True)
class Options:
    """Checked settings, with canonical names and plain Python numbers."""

    method: str = "zca"
    n_components: int | float | None = None
    epsilon: float = 0.0
    ddof: int = 0
    shrinkage: float | str | None = None
    center: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.center, bool | np.bool_):
            raise refuse("center", self.center, "True or False")
        method = self.method.replace("_", "-") if isinstance(self.method, str) else self.method
        checked = {
            "method": canonical_name(method),
            "n_components": _components(self.n_components),
            "epsilon": check_number("epsilon", self.epsilon),
            "ddof": check_count("ddof", self.ddof, 0),
            "shrinkage": _shrinkage(self.shrinkage),
            "center": bool(self.center),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def base_method(self) -> str:
        """The method that runs on the features, once any standardizing is done."""
        return self.method.removesuffix("-cor")

    @property
    def spectral(self) -> bool:
        """Whether the method scales principal components."""
        return self.base_method in ("zca", "pca")

    @property
    def standardizes(self) -> bool:
        return self.method.endswith("-cor")

    @property
    def rotates(self) -> bool:
        """Whether the outputs are principal components, rather than one for each feature."""
        return self.base_method == "pca"

    @property
    def least_samples(self) -> int:
        return max(2 if self.center else 1, self.ddof + 1)

    def check_features(self, features: int) -> None:
        if (self.n_components or 0) > features:
            raise refuse("n_components", self.n_components, f"at most n_features={features}")


def _components(value: Any) -> int | float | None:
    allowed = "a positive integer, a share of the variance strictly between 0 and 1, or None"
    if value is None:
        return None
    if is_integer(value) and value > 0:
        return int(value)
    if check_number("n_components", value, allowed, most=1) in (0, 1):
        raise refuse("n_components", value, allowed)
    return float(value)


def _shrinkage(value: Any) -> float | str | None:
    if value is None:
        return None
    if isinstance(value, str) and value.lower().replace("_", "-") == LEDOIT_WOLF:
        return LEDOIT_WOLF
    return check_number("shrinkage", value, f"a number from 0 to 1, {LEDOIT_WOLF!r} or None", 1)
