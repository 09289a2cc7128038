"""The four passes over the activations. An implementation of them knows nothing of whitening."""

from typing import Any, NamedTuple, Protocol

from bwref._arrays.namespaces import Array
from bwref._matrices.moments import SplitMoments

Held = Any
"""What an implementation keeps of a batch between passes: a nest of tuples of arrays and None.

It stands for the centred batch xc, and only the implementation that made it may look inside.
"""


class Unavailable(str):
    """Why an implementation cannot run on this machine at all, whatever the input."""


class Sums(NamedTuple):
    """Sums of the gradient dy over the samples."""

    total: Array  # of all of them, (d,)
    kept: Array  # of those that the mask keeps, (d,)
    outer: Array  # ``dyᵀ xc`` over the kept ones, for each block


class Passes(Protocol):
    """The passes over batches of one shape, dtype and feature axis.

    Covariances are a stack with one matrix for each group. The matrices M are a stack with one
    for each block: the blocks are the groups, or one block of all the features.

    A batch in half precision has float32 sums and matrices. Its outputs keep its own dtype.

    A mask marks the samples to keep, and covers the first few of the axes other than the feature
    axis. The other samples may hold anything, and count as ``xc = 0``.
    """

    def measure(self, x: Array, mask: Array | None) -> tuple[SplitMoments, Held]:
        """The moments of the kept samples, and the batch centred on their mean."""

    def apply(self, held: Held, matrices: Array, bias: Array | None) -> Array:
        """``M xc + bias`` for each sample, in the shape of x."""

    def reduce(self, dy: Array, held: Held) -> tuple[Sums, Held]:
        """The sums that the matrices' gradients need, and ``held`` with dy added to it."""

    def input_gradient(
        self, held: Held, matrices: Array, d_covariance: Array, offset: Array
    ) -> Array:
        """``Mᵀ dy + d_covariance xc + offset`` for each kept sample, and 0 for the others.

        ``held`` comes from `reduce`, and ``d_covariance`` is symmetric.
        """

    # These two need not read the batch: an implementation may hold x and the centre as they are.

    def hold(self, x: Array, center: Array | None, mask: Array | None) -> Held:
        """The batch centred on a mean from elsewhere, as at inference, or else as it is."""

    def recenter(self, held: Held, step: Array) -> Held:
        """Move the centre by ``step``, as from a replica's own mean to that of them all."""
