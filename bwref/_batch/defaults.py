"""The layers' defaults, and which method a layer runs after loading stored weights.

Weights only give their predictions under the method that they were trained with. Stored weights
therefore name their method. Those of version 0.1 do not, and its default was ``"itn"``.
"""

from bwref._matrices.methods import METHODS

DEFAULT_METHOD = "itn-cor"

DEFAULT_GROUP_SIZE = 64
"""That of `BatchWhitening`, and so of the tools. The shapes of stored weights depend on it."""

_UNNAMED_DEFAULT = "itn"
_UNNAMED_METHODS = ("bn", "pca", "zca", "cholesky", "itn")
"""The methods that weights without a method's name can have been trained with."""


def default_shrinkage(method: str) -> float | str:
    """What ``shrinkage=None`` means. The paper's methods stay exactly the paper's."""
    return "auto" if method == DEFAULT_METHOD else 0.0


def default_epsilon(method: str) -> float:
    """The ε of the PyTorch and Flax modules.

    A method on the correlation matrix takes that of both frameworks' batch norm, and so treats
    small features as that does. The others take the paper's.
    """
    return 1e-5 if method.endswith("-cor") else 1e-3


def method_after_loading(own: str, stored: str | None, *, is_default: bool) -> str:
    """The method that a layer must run to give the predictions of the weights it is loading.

    Args:
        own: The layer's method now.
        stored: The method that the weights name, or None if they name none.
        is_default: Whether the user left the layer's method to the default. Such a layer takes on
            the method of weights that any version's default layer can have stored.

    Raises:
        ValueError: If the weights belong to another method.
    """
    # `own` is another method if the user has assigned one since.
    if is_default and {own, stored or _UNNAMED_DEFAULT} <= {_UNNAMED_DEFAULT, DEFAULT_METHOD}:
        return stored or _UNNAMED_DEFAULT
    if stored == own or (stored is None and own in _UNNAMED_METHODS):
        return own
    if stored is None:
        raise ValueError(
            f"These weights are from version 0.1, whose layers had no method {own!r}. Build the "
            f"layer with the method that they were trained with: the default was "
            f"`method={_UNNAMED_DEFAULT!r}`."
        )
    if stored not in METHODS:
        raise ValueError(
            f"These weights were trained with the method {stored!r}, which is not registered. Call "
            f"`bwref.register_method` for it, and build the layer with `method={stored!r}`."
        )
    raise ValueError(
        f"These weights were trained with the method {stored!r}, and would give other predictions "
        f"with this layer's {own!r}. Build the layer with `method={stored!r}`."
    )
