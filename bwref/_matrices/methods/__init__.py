"""The table of whitening methods. A new one is a file beside this and a line in `METHODS`."""

from bwref._matrices.methods import bn, cholesky, itn, pca, zca
from bwref._matrices.methods.base import Method
from bwref._matrices.methods.correlation import on_correlation

__all__ = ["METHODS", "Method", "canonical_name"]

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

_ALIASES = {"cd": "cholesky", "iternorm": "itn"}


def canonical_name(method: object) -> str:
    """The key in `METHODS` for a name or alias in any letter case."""
    name = method.lower() if isinstance(method, str) else ""
    name = _ALIASES.get(name, name)
    if name not in METHODS:
        allowed = ", ".join(map(repr, [*METHODS, *_ALIASES]))
        raise ValueError(f"`method` must be one of {allowed}. Received: method={method!r}")
    return name
