"""Telling which implementation of the passes runs."""

from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.inputs import as_array
from bwref._arrays.namespaces import namespace_of
from bwref._batch.defaults import DEFAULT_METHOD
from bwref._batch.settings import Settings
from bwref._passes import choose


class Kernels(NamedTuple):
    """What `kernels` found.

    Attributes:
        name: The implementation, as the environment variable ``BWREF_KERNELS`` takes it.
        reason: Why it is this one.

    Example:
        >>> import bwref
        >>> bwref.kernels(np.zeros((100, 4))).name
        'portable-cpu'
    """

    name: str
    reason: str


def kernels(x: Any = None, *, axis: int = -1, group_size: int | None = 64) -> Kernels:
    """Which code would whiten a batch like ``x``, and why. ``BWREF_KERNELS`` forces a choice.

    The fused kernels run on PyTorch's or XLA's own threads, and for NumPy on as many as its BLAS
    has. Their results do not depend on the number. They keep the input and no copy, so PyTorch
    refuses a backward pass if it was changed in place, as it does for its own batch norm. The
    Triton kernels compile during the first step. With channels first, they take only maps whose
    positions are a multiple of 16, so not 14 × 14. A compiled step keeps the choice of its trace.

    Args:
        x: An array of any library, whose values are not read. By default, float32 images in NumPy.
        axis: The feature axis.
        group_size: As for `whiten`. For a layer with ``recovery="coloring"``, pass None.

    Example:
        >>> kernels(np.zeros((100, 4), "float64")).reason
        'the fused passes take float32'
    """
    x = np.broadcast_to(np.float32(0), (64, 32, 32, 64)) if x is None else as_array("x", x)
    groups = Settings(method=DEFAULT_METHOD, axis=axis, group_size=group_size).groups(x.shape)
    xp = namespace_of(x)
    choice = choose(xp, x, x.dtype, groups.size, axis=axis, watched=xp.watcher(x) == "tracer")
    return Kernels(choice.name, choice.reason)
