"""What a fit keeps of the samples that it has seen. Summaries merge, and never change."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.checks import MAX_ENTRIES
from bwref._arrays.groups import Groups
from bwref._arrays.inputs import as_array, read, require_finite, with_exact_integers
from bwref._arrays.namespaces import Array, is_tensorflow_tensor, namespace_of
from bwref._arrays.slices import slices
from bwref._fitted.axes import Layout
from bwref._fitted.higher_moments import HigherMoments
from bwref._fitted.options import LEDOIT_WOLF, Options
from bwref._matrices.moments import Moments
from bwref._passes import select

_NARROW = 256
"""Up to this many features, products in float64 cost little more than reading the samples."""

_UNDERFLOW = 1e-25
"""Variances below this are sums of squares that float32 may have flushed to zero."""


@dataclass(frozen=True, eq=False)
class Summary:
    """The samples themselves while they are fewer than the features, and then their moments.

    Attributes:
        order: Which `HigherMoments` go with the moments: "none", "pooled" or "per-feature".
        data_epsilon: The machine epsilon of the finest samples.
        coarser: Each larger one, with its number of samples.
        product_epsilon: That of the products behind the moments, as a mean over the samples.
    """

    layout: Layout
    order: str
    count: int = 0
    rows: tuple[NDArray[Any], ...] = ()
    moments: Moments | None = None
    tails: HigherMoments | None = None
    data_epsilon: float = 0.0
    product_epsilon: float = 0.0
    coarser: tuple[tuple[float, int], ...] = ()

    @staticmethod
    def order_for(options: Options) -> str:
        if options.shrinkage != LEDOIT_WOLF:
            return "none"
        return "per-feature" if options.standardizes else "pooled"

    def check_room(self, more: int) -> None:
        count, features = self.count + more, self.layout.features
        if min(count, features) * features > MAX_ENTRIES:
            raise ValueError(
                f"Neither {count:,} samples of {features:,} features nor their covariance fit in "
                f"{MAX_ENTRIES:,} entries. Fit on at most {MAX_ENTRIES // features:,} samples, or "
                "on fewer features, such as patches or channels."
            )

    def extend(self, name: str, x: Array) -> "Summary":
        """With the samples of ``x``, which is read in slices."""
        features = self.layout.features
        self.layout.check(name, x.shape)
        self.check_room(math.prod(x.shape) // features)
        if getattr(x, "requires_grad", False):
            warnings.warn(
                f"`{name}` requires a gradient, but none flows through a fit: its statistics are "
                "constants. Pass `.detach()` to say so, or differentiate through `bwref.whiten`.",
                stacklevel=5,
            )
        summary = self
        # Merging takes a few passes over the covariance, so a slice is no smaller than that.
        for index in slices(tuple(x.shape), self.layout.axes(len(x.shape)), features**2):
            summary = summary._add(name, x[index], index[0].start)
        return summary

    def _add(self, name: str, chunk: Array, first_row: int) -> "Summary":
        xp, array, _ = given = read(name, with_exact_integers(as_array(name, chunk)))
        is_on_a_tape = is_tensorflow_tensor(array) and xp.recorded_by(array) != "nothing"
        if is_on_a_tape or not xp.is_concrete(array):
            raise TypeError(
                f"A fit reads the values of `{name}`, so it cannot run under `jit` or `grad`, in a "
                "`tf.function`, or on a tensor that a `GradientTape` records"
            )
        rows = self.layout.rows(xp, xp.stop_gradient(array))
        count, features = rows.shape
        if not count:
            return self
        part = Summary(self.layout, self.order, count, data_epsilon=given.epsilon)
        if self.count + count < features:
            require_finite(name, array, first_row)
            return self.merge(replace(part, rows=(xp.to_numpy(rows).copy(),)))
        try:
            return self.merge(part._measured(rows))
        except OverflowError:
            # The moments show a bad value for free, so only now is it worth looking for.
            require_finite(name, array, first_row)
            raise ValueError(
                f"`{name}` holds values so large that their moments overflow"
            ) from None

    def merge(self, other: "Summary") -> "Summary":
        if not (self.count and other.count):
            return self if self.count else other
        self.check_room(other.count)
        count = self.count + other.count

        def mean(own: Any, added: Any) -> Any:
            return own + other.count / count * (added - own)

        (finest, _), *coarser = sorted((self._precisions() + other._precisions()).items())
        both = replace(self, count=count, data_epsilon=finest, coarser=tuple(coarser))
        if self.rows and other.rows and count < self.layout.features:
            return replace(both, rows=self.rows + other.rows)

        first, second = self.condensed(), other.condensed()
        assert first.moments is not None
        assert second.moments is not None
        moments, tails = first.moments.merge(second.moments), None
        if first.tails and second.tails:
            own = first.tails.about(first.moments, moments.mean)
            added = second.tails.about(second.moments, moments.mean)
            tails = HigherMoments(*map(mean, own, added))
        epsilon = mean(first.product_epsilon, second.product_epsilon)
        return replace(both, rows=(), moments=moments, tails=tails, product_epsilon=epsilon)

    def _precisions(self) -> Counter[float]:
        counts = Counter(dict(self.coarser))
        return counts + Counter({self.data_epsilon: self.count - counts.total()})

    def condensed(self) -> "Summary":
        """With moments in place of any samples."""
        return self._measured(np.concatenate(self.rows, dtype=np.float64)) if self.rows else self

    def _measured(self, rows: Array, *, widen: bool = False) -> "Summary":
        xp, features = namespace_of(rows), self.layout.features
        if widen or xp.tf32 or features <= _NARROW:
            rows = xp.widen(rows)
        xp, groups = xp.without_tf32(), Groups(features, features)  # JAX may have no float64.
        with np.errstate(all="ignore"):
            _, pivot, offset, product = select(xp, rows, -1, groups, groups).measure(rows, None)[0]
            mean = xp.to_numpy(pivot).astype(np.float64) + xp.to_numpy(offset)
            tails = None
            if self.order != "none":
                tails = HigherMoments.measure(
                    xp, rows - pivot - offset, self.order == "per-feature"
                )
        covariance = xp.to_numpy(product).astype(np.float64, copy=False)
        largest = (variances := np.diagonal(covariance[0])).max()
        smallest = variances.min(where=variances > 0, initial=largest)
        if not (widen or _UNDERFLOW < smallest <= largest < np.inf):
            return self._measured(rows, widen=True)
        if not (np.isfinite(largest) and (tails is None or np.isfinite(tails.fourth).all())):
            raise OverflowError("The samples are so large that their moments overflow")
        moments = Moments(np.float64(self.count), mean, covariance)
        epsilon = xp.epsilon(rows)
        return replace(self, rows=(), moments=moments, tails=tails, product_epsilon=epsilon)

    def state(self) -> dict[str, Any]:
        """Built-in types and NumPy arrays only, so that no stored file names a private class."""
        nested = {"layout": self.layout, "moments": self.moments, "tails": self.tails}
        plain = {name: value for name, value in vars(self).items() if name != "coarser" or value}
        return {**plain, **{name: value and tuple(value) for name, value in nested.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Summary":
        kinds = {"layout": Layout, "moments": Moments, "tails": HigherMoments}
        nested = {name: state[name] and kind(*state[name]) for name, kind in kinds.items()}
        return cls(**{**state, **nested})
