"""The table of whitening methods. In their formulas, dX is a loss's gradient with respect to X.

A new one is a file like ``cholesky.py``, a line in `METHODS` and a row in the manual. Multiply with
``xp.multi_dot``, which keeps full precision. Add its plain form to `bwref.reference`, and its name
to ``tests/support/oracle.py``, and the tests cover it on every backend.
"""

from bwref._matrices.methods import bn, cholesky, itn, pca, zca
from bwref._matrices.methods.base import Method
from bwref._matrices.methods.correlation import on_correlation

__all__ = ["BUILT_IN", "METHODS", "Method", "canonical_name", "spelling"]

METHODS: dict[str, Method] = {
    "bn": bn.METHOD,
    "pca": pca.METHOD,
    "zca": zca.METHOD,
    "cholesky": cholesky.METHOD,
    "itn": itn.METHOD,
    "pca-cor": on_correlation(pca.METHOD),
    "zca-cor": on_correlation(zca.METHOD),
    "itn-cor": on_correlation(itn.AT_FIXED_TRACE),
}

BUILT_IN = tuple(METHODS)
"""The names that `METHODS` has before `register_method` adds to it."""

_ALIASES = {"cd": "cholesky", "iternorm": "itn"}


def spelling(method: object) -> str:
    """The key that `METHODS` would have for a name or alias, in any case and with - or _."""
    name = method.lower().replace("_", "-") if isinstance(method, str) else ""
    return _ALIASES.get(name, name)


def canonical_name(method: object) -> str:
    """The `spelling` of a method that exists."""
    name = spelling(method)
    if name not in METHODS:
        allowed = ", ".join(map(repr, [*METHODS, *_ALIASES]))
        raise ValueError(
            f"`method` must be one of {allowed}. Any other must first be registered with "
            f"`bwref.register_method`, also to load a model that uses it. Received: {method=}"
        )
    return name
