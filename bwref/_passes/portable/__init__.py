"""The passes as array operations, which every library can run, trace and differentiate.

With ``A = (W G)ᵀ``, five products touch the activations: ``xcᵀ xc`` and ``xc A`` forward, and
``dyᵀ xc``, ``dy Aᵀ`` and ``xc dΣ`` backward. Only the centred input is saved. JAX gets the
accelerator's layout on any device, since a trace does not know where it will run.
"""

from typing import NamedTuple

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.moments import SplitMoments, divisor
from bwref._passes.portable import layouts
from bwref._passes.portable.precision import Precision
from bwref._passes.portable.products import Operand, Products
from bwref._passes.portable.samples import ExampleSamples, Samples
from bwref._passes.protocol import Sums


class _Held(NamedTuple):
    centered: Operand
    mask: Array | None  # shaped to broadcast with the flat view of `Samples`
    upstream: Operand = ()
    # Rounding the centred copy to half precision moves its mean off zero. If dy has a mean too, the
    # product of the two errors grows with the batch. These let the backward pass subtract it.
    drift: Array | None = None  # how far rounding has moved the mean of the copy
    upstream_mean: Array | None = None


class PortablePasses:
    """`Passes` that hold a centred copy of the batch, laid out for a CPU or for an accelerator.

    Only an accelerator's copy can stay in half precision, and only if ``narrow`` allows it.

    With ``per_example``, x is (n, d, s), and every count, vector and stack has a batch axis.
    """

    def __init__(
        self,
        xp: Namespace,
        x: Array,
        axis: int,
        groups: Groups,
        blocks: Groups,
        *,
        accelerated: bool = False,
        narrow: bool = False,
        per_example: bool = False,
    ) -> None:
        self._xp, self._groups, self._blocks = xp, groups, blocks
        self._samples = ExampleSamples(xp, x) if per_example else Samples(xp, x, axis)
        self._precision = Precision(xp, x, narrow=narrow and accelerated and groups.size > 1)
        choose = layouts.for_accelerator if accelerated else layouts.for_cpu
        choose = layouts.for_examples if per_example else choose
        layout = choose(self._samples, blocks.size)
        self._products = Products(self._samples, self._precision, layout)

    def measure(self, x: Array, mask: Array | None) -> tuple[SplitMoments, _Held]:
        xp, samples, products, precision = self._xp, self._samples, self._products, self._precision
        x, mask = precision.widen(samples.flatten(x)), samples.flatten_mask(mask)
        # A mean near 1e6 is rounded by more than a small spread around it, so centre in two steps:
        # on a pivot near the data, then on the mean of what is left. A constant gives exactly zero.
        count = samples.number(mask, x)
        m = divisor(xp, count)
        if mask is None:
            pivot = samples.first(xp.stop_gradient(x))
        else:
            pivot = samples.total(samples.keep(xp.stop_gradient(x), mask)) / m
        # Centring after the cut lets a framework overwrite each piece while it is in the cache.
        centered = products.subtract(products.arrange(x), pivot, mask)
        offset = products.total(centered) / m
        held = self._round(products.subtract(centered, offset, mask, in_place=True), mask)
        outer = self._outer(held.centered, held.centered, self._groups)
        return SplitMoments(
            count, pivot, offset, precision.scaled(outer) / samples.per_matrix(m)
        ), held

    def apply(self, held: _Held, matrices: Array, bias: Array | None) -> Array:
        on_rows = self._xp.matrix_transpose(self._by_slab(matrices, self._blocks))
        y = self._products.apply([(held.centered, self._precision.scaled(on_rows))], bias)
        return self._samples.restore(self._precision.like_input(y))

    def reduce(self, dy: Array, held: _Held) -> tuple[Sums, _Held]:
        samples, precision = self._samples, self._precision
        dy = precision.operand(samples.flatten(dy))
        upstream = self._products.arrange(samples.keep(dy, held.mask))
        kept_total = self._products.total(tuple(map(precision.widen, upstream)))
        total = kept_total if held.mask is None else samples.total(precision.widen(dy))
        outer = self._outer(upstream, held.centered, self._blocks)
        if held.drift is not None:
            left, right = (self._blocks.stack(self._xp, each) for each in (kept_total, held.drift))
            outer -= left[..., :, None] * right[..., None, :]
            held = held._replace(upstream_mean=self._mean(kept_total, held.mask))
        return Sums(total, kept_total, outer), held._replace(upstream=upstream)

    def input_gradient(
        self, held: _Held, matrices: Array | None, d_covariance: Array | None, offset: Array
    ) -> Array:
        if held.upstream_mean is not None and matrices is not None:
            xp, blocks, gain = self._xp, self._blocks, self._precision.gain
            excess = gain * self._precision.excess(matrices / gain)
            lost = xp.sum(blocks.stack(xp, held.upstream_mean)[..., None] * excess, axis=-2)
            matrices, offset = matrices - excess, offset + blocks.unstack(xp, lost)
        terms = []
        if matrices is not None:
            terms.append((held.upstream, self._by_slab(matrices, self._blocks)))
        if d_covariance is not None:
            by_slab = self._by_slab(d_covariance, self._groups)
            terms.append((held.centered, self._precision.scaled(by_slab)))
        dx = self._precision.like_input(self._products.apply(terms, offset))
        return self._samples.restore(self._samples.keep(dx, held.mask))

    def hold(self, x: Array, center: Array | None, mask: Array | None) -> _Held:
        samples, products = self._samples, self._products
        x, mask = self._precision.widen(samples.flatten(x)), samples.flatten_mask(mask)
        if center is None:
            return self._store(products.arrange(samples.keep(x, mask)), mask)
        return self._store(products.subtract(products.arrange(x), center, mask), mask)

    def recenter(self, held: _Held, step: Array) -> _Held:
        centered = tuple(map(self._precision.load, held.centered))
        moved = self._round(self._products.subtract(centered, step, held.mask), held.mask)
        return moved if held.drift is None else moved._replace(drift=held.drift + moved.drift)

    def _mean(self, total: Array, mask: Array | None) -> Array:
        return total / divisor(self._xp, self._samples.number(mask, total))

    def _round(self, centered: Operand, mask: Array | None) -> _Held:
        """Hold the centred batch for a backward pass, and note how rounding moved its mean."""
        if not self._precision.narrow:
            return _Held(centered, mask)
        excess = tuple(map(self._precision.excess, centered))
        held = self._store(tuple(x - e for x, e in zip(centered, excess, strict=True)), mask)
        return held._replace(drift=-self._mean(self._products.total(excess), mask))

    def _store(self, centered: Operand, mask: Array | None) -> _Held:
        return _Held(tuple(map(self._precision.store, centered)), mask)

    def _outer(self, a: Operand, b: Operand, groups: Groups) -> Array:
        """``aᵀ b`` for each of ``groups``, where b is the held batch."""
        outer = self._precision.scaled(self._products.outer(a, b))
        return groups.from_block_diagonal(self._xp, outer, self._products.slabs)

    def _by_slab(self, matrices: Array, groups: Groups) -> Array:
        """One matrix for each slab of `layouts`, with those of its groups on the diagonal."""
        return groups.to_block_diagonal(self._xp, matrices, self._products.slabs)
