"""The paper's Algorithm 1 and its backward pass.

Rows are samples. With ``A = (W G)ᵀ``, five products touch the activations::

    forward     S = xcᵀ xc / m      y = xc A + b
    backward    dAᵀ = dyᵀ xc        dx = (dy − mean dy) Aᵀ + xc (dS + dSᵀ) / m
"""

from typing import Any, NamedTuple

from bwref import _folding, _matrices
from bwref._moments import Pool, divisor, measure
from bwref._namespaces import Array, Namespace
from bwref._products import Operand, Products
from bwref._samples import Samples
from bwref._settings import Settings


class Statistics(NamedTuple):
    """What a training batch tells a running estimator."""

    count: Array
    mean: Array
    covariance: Array  # ridge included
    whitening: Array


class Saved(NamedTuple):
    """What the output and the backward pass are computed from. Only ``centered`` is large."""

    centered: Operand
    mask: Array | None
    count: Array
    whitening: Array
    folded: Array
    weight: Array | None
    bias: Array | None
    matrices: Any


class Algorithm:
    """Whitening and recovery for batches shaped like ``x``.

    ``weight`` is None, a scale (d,) or a coloring (d, d), and ``bias`` None or a shift (d,).
    ``mask`` marks the kept samples; the others come out as the shift. ``pool`` joins the batches
    of all replicas.
    """

    def __init__(
        self,
        xp: Namespace,
        settings: Settings,
        x: Array,
        *,
        coloring: bool = False,
        pool: Pool | None = None,
    ) -> None:
        self.xp, self.settings, self.pool = xp, settings, pool
        self.groups = settings.groups(x.shape)
        self.samples = Samples(xp, x, settings.axis)
        self.products = Products(self.samples, self.groups, dense=coloring)

    def train(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, Statistics]:
        """Whiten by the batch's own statistics, with `backward` as the framework's gradient."""
        saved, statistics = self.prepare(x, weight, bias, mask)

        def gradients(dy: Array, saved: Saved) -> tuple[Array, ...]:
            return tuple(g for g in self.backward(dy, saved) if g is not None)

        primals = tuple(p for p in (x, weight, bias) if p is not None)
        return self.xp.with_gradient(self.output, gradients, primals, saved), statistics

    def infer(
        self,
        x: Array,
        mean: Array,
        whitening: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
    ) -> Array:
        """Whiten by given statistics."""
        samples, products = self.samples, self.products
        mask = None if mask is None else samples.flatten_mask(mask)
        centered = products.subtract(products.arrange(samples.flatten(x)), mean, mask)
        folded = _folding.fold(self.xp, self.groups, products.slabs, whitening, weight)
        return self._affine(centered, folded, bias)

    def prepare(
        self,
        x: Array,
        weight: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Saved, Statistics]:
        """All of the forward pass but its last product."""
        xp, samples, groups, settings = self.xp, self.samples, self.groups, self.settings
        mask = None if mask is None else samples.flatten_mask(mask)
        (count, mean, scatter), centered = measure(
            samples, groups, self.products, samples.flatten(x), mask, self.pool
        )
        covariance, whitening, matrices = _matrices.forward(
            xp, settings.kernel, groups, scatter, settings.epsilon, settings.iterations
        )
        folded = _folding.fold(xp, groups, self.products.slabs, whitening, weight)
        saved = Saved(centered, mask, count, whitening, folded, weight, bias, matrices)
        return saved, Statistics(*map(xp.constant, (count, mean, covariance, whitening)))

    def output(self, saved: Saved) -> Array:
        return self._affine(saved.centered, saved.folded, saved.bias)

    def backward(self, dy: Array, saved: Saved) -> tuple[Array, Array | None, Array | None]:
        """dy -> (dx, d_weight, d_bias). The last two cover this replica's samples only."""
        xp, samples, groups, products = self.xp, self.samples, self.groups, self.products
        slabs, mask = products.slabs, saved.mask
        dy = samples.flatten(dy)
        kept = samples.keep(dy, mask)
        total = samples.total(kept)
        d_bias = None if saved.bias is None else total if mask is None else samples.total(dy)

        upstream = products.arrange(kept)
        d_folded = products.outer(upstream, saved.centered)
        d_whitening, d_weight = _folding.unfold(
            xp, groups, slabs, d_folded, saved.whitening, saved.weight
        )
        if self.pool:
            d_whitening, total = self.pool(d_whitening, total)
        count = divisor(samples, saved.count)
        d_scatter = _matrices.backward(
            xp, self.settings.kernel, groups, d_whitening / count, saved.matrices
        )

        # Centring dy would be one more pass over it, so its mean goes through A as a bias.
        mean = slabs.stack(xp, total / count)
        offset = slabs.unstack(xp, -xp.sum(mean[..., None] * saved.folded, axis=-2))
        spread = groups.to_block_diagonal(xp, d_scatter, slabs)
        dx = products.apply([(upstream, saved.folded), (saved.centered, spread)], offset)
        return samples.restore(samples.keep(dx, mask)), d_weight, d_bias

    def _affine(self, centered: Operand, folded: Array, bias: Array | None) -> Array:
        terms = [(centered, self.xp.matrix_transpose(folded))]
        return self.samples.restore(self.products.apply(terms, bias))
