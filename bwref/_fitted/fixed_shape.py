"""A transform as arrays whose shapes are known before the fit, as a network's weights must be."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.checks import MAX_ENTRIES, check_count, refuse
from bwref._arrays.namespaces import Array, Namespace
from bwref._fitted import maps
from bwref._fitted.axes import Layout
from bwref._fitted.options import Options
from bwref._fitted.transform import WhiteningTransform


@dataclass(frozen=True)
class Form:
    """One direction of a transform: dense, or in the low-rank form if ``max_rank`` is given."""

    options: Options
    axis: tuple[int, ...]
    invert: bool
    max_rank: int | None

    def __post_init__(self) -> None:
        options = self.options
        if options.rotates and isinstance(options.n_components, float):
            allowed = "an integer for PCA, since a layer's output shape cannot depend on the data"
            raise refuse("n_components", options.n_components, allowed)
        if self.max_rank is not None:
            if options.rotates or not options.spectral:
                raise refuse("max_rank", self.max_rank, f"None for method={options.method!r}")
            object.__setattr__(self, "max_rank", check_count("max_rank", self.max_rank, 1))

    @staticmethod
    def arguments(transform: WhiteningTransform, feature_shape: Any = None) -> dict[str, Any]:
        """The options, axes and rank of the form that holds ``transform`` exactly."""
        layout, linear = transform._layout, transform._solution.whitening
        shape = layout.shape if feature_shape is None else feature_shape
        if np.prod(shape) != layout.features:
            raise refuse("feature_shape", shape, f"a shape of {layout.features} features")
        axis = tuple(range(-np.size(shape) - layout.trailing, -layout.trailing))
        arguments = {**asdict(transform._options), "axis": axis, "feature_shape": shape}
        if transform._options.rotates:
            arguments["n_components"] = linear.outputs
        elif isinstance(linear, maps.LowRank):
            arguments["max_rank"] = linear.basis.shape[1]
        return arguments

    def rank_of(self, transform: WhiteningTransform) -> int | None:
        """That of a batch of the fitted data, if the axes count from its start."""
        if min(self.axis) < 0 or (self.invert and self.options.rotates):
            return None
        return max(self.axis) + 1 + transform._layout.trailing

    def shapes(self, features: int) -> dict[str, tuple[int, ...]]:
        self.options.check_features(features)
        if rank := self.max_rank:
            shapes = (features, rank), (rank,), (), (features,), (features,)
            return {"mean": (features,), **dict(zip(maps.LowRank._fields, shapes, strict=True))}
        outputs = self._outputs(features)
        if features * outputs > MAX_ENTRIES:
            raise ValueError(
                f"A matrix of {features:,} × {outputs:,} has more than {MAX_ENTRIES:,} entries. "
                "Give `max_rank` for ZCA, or `n_components` for PCA."
            )
        shape = (outputs, features) if self.invert else (features, outputs)
        return {"mean": (features,), "matrix": shape}

    def values(self, transform: WhiteningTransform) -> list[NDArray[Any]]:
        """An array for each of `shapes`. Components that the transform lacks are zero."""
        solution = transform._solution
        shapes = self.shapes(solution.mean.size).values()
        linear = solution.coloring if self.invert else solution.whitening
        if not self.max_rank:
            linear = linear.dense()
        elif isinstance(linear, maps.Product):
            allowed = "None for these data, whose scales differ too much for it. Or use 'zca-cor'"
            raise refuse("max_rank", self.max_rank, allowed)
        elif not (isinstance(linear, maps.LowRank) and linear.basis.shape[1] <= self.max_rank):
            allowed = (
                f"None for these {transform.count} samples, unless it covers them and they are "
                "fewer than the features, or covers an `n_components` of under half the features"
            )
            raise refuse("max_rank", self.max_rank, allowed)
        values = [np.zeros(shape) for shape in shapes]
        for padded, part in zip(values, (solution.mean, *linear), strict=True):
            padded[tuple(map(slice, part.shape))] = part
        return values

    def layouts(
        self, shape: Sequence[Any], feature_shape: tuple[int, ...] | None
    ) -> tuple[Layout, Layout]:
        """Where the features are in an input of ``shape``, and in its output."""
        has_components = self.invert and self.options.rotates
        if feature_shape:
            rank = len(shape) + (len(self.axis) - 1 if has_components else 0)
            if rank == len(self.axis) or rank == max(self.axis):
                rank += 1  # Too few axes for a batch: this is one example.
            fits = all(-rank <= axis < rank for axis in self.axis)
            data = Layout.of((1,) * rank if fits else shape, self.axis)
        elif has_components:
            raise ValueError(
                "An inverted PCA cannot tell its output shape from its input. Call `adapt` first, "
                "or give `feature_shape`."
            )
        else:
            data = Layout.of(shape, self.axis)
        whitened = data = data._replace(shape=feature_shape or data.shape)
        if self.options.rotates:
            whitened = data._replace(shape=(self._outputs(data.features),))
        given, result = (whitened, data) if self.invert else (data, whitened)
        given.check("inputs", shape)
        return given, result

    def apply(
        self, xp: Namespace, x: Array, weights: Sequence[Array], layouts: tuple[Layout, Layout]
    ) -> Array:
        mean, linear = weights[0], maps.from_arrays(weights[1:])

        def function(rows: Array) -> Array:
            return linear.apply(xp, rows) + mean if self.invert else linear.apply(xp, rows - mean)

        return layouts[0].map(xp, function, x, layouts[1])

    def _outputs(self, features: int) -> int:
        return int(self.options.n_components or features) if self.options.rotates else features
