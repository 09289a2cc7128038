"""What a whitening method provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bwref._arrays.namespaces import Array, Namespace


@dataclass(frozen=True)
class Method:
    """A map from covariances Σ to whitening matrices G, over stacks of shape (..., g, g).

    Attributes:
        forward: ``(xp, Σ, iterations) -> (G, saved)``. Σ is finite and symmetric. G may have a
            wider dtype than Σ, and ``saved`` is a nest of tuples of arrays.
        backward: ``(xp, dG, saved) -> dΣ``. Only the symmetric part of dΣ counts.
        needs_definite: Given ``iterations``, whether an eigenvalue that rounding has pushed
            below zero would break the method.
        diagonal: Whether G depends on the variances alone, so that groups make no difference.
        needs_autodiff: Whether ``backward`` needs a library that can differentiate.
        can_avoid_solvers: Whether it only multiplies where `Namespace.avoids_eigh`.
    """

    forward: Callable[[Namespace, Array, int], tuple[Array, Any]]
    backward: Callable[[Namespace, Array, Any], Array]
    needs_definite: Callable[[int], bool] = lambda iterations: True
    diagonal: bool = False
    needs_autodiff: bool = False
    can_avoid_solvers: bool = False
