"""Fitting a transform to a data set, and the transform: applying, inverting and storing it."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import array_api_compat
import numpy as np

from bwref._arrays.inputs import (
    Input,
    as_array,
    is_foreign,
    read,
    require_finite,
    sliceable,
    with_exact_integers,
)
from bwref._arrays.slices import slices
from bwref._fitted import dask, maps, storing
from bwref._fitted.axes import Layout
from bwref._fitted.options import Options
from bwref._fitted.solvers import Solution, derive_maps
from bwref._fitted.sources import summarize
from bwref._fitted.summary import Summary
from bwref._naming import published_as


@published_as("bwref.fitted")
class WhiteningTransform:
    """The fixed map ``y = G (x − mean)`` and its inverse, as `fit_whitening` returns it.

    It is immutable, applies to arrays of any library, whichever it was fitted on, and can be
    saved or pickled. Its own arrays are NumPy's, in float64.

    Example:
        >>> import bwref
        >>> transform = bwref.fit_whitening([[-1, 0], [3, 0], [-1, 1], [3, 1]])
        >>> transform.mean.tolist(), transform.matrix().tolist()
        ([1.0, 0.5], [[0.5, 0.0], [0.0, 2.0]])
        >>> transform.apply([5, 2]).tolist(), transform.invert([2, 3]).tolist()
        ([2.0, 3.0], [5.0, 2.0])
    """

    def __init__(self, options: Options, layout: Layout, count: int, solution: Solution) -> None:
        """Not for users: call `fit_whitening`."""
        self._options, self._layout, self._count, self._solution = options, layout, count, solution
        for array in (solution.mean, solution.variances, *solution.whitening, *solution.coloring):
            array.flags.writeable = False
        outputs = (solution.whitening.outputs,)
        self._whitened = layout._replace(shape=outputs) if options.rotates else layout
        self._placed: dict[bool, tuple[object, Any, maps.Map]] = {}

    @property
    def method(self) -> str:
        """The method's canonical name."""
        return self._options.method

    @property
    def count(self) -> int:
        """The number of samples that were fitted."""
        return self._count

    @property
    def mean(self) -> Any:
        """Their mean, in the shape of the feature axes. It is zero with ``center=False``."""
        return self._solution.mean.reshape(self._layout.shape)

    @property
    def variances(self) -> Any:
        """The variance of each principal component up to ``n_components``, in descending order.

        They are the standardized features' for the -cor methods, and hold no ridge or shrinkage.
        For methods without components, they are the features' own.
        """
        return self._solution.variances

    @property
    def rank(self) -> int:
        """The rank of G: how many directions neither truncation nor the cutoff removed."""
        return self._solution.rank

    @property
    def shrinkage(self) -> float:
        """The shrinkage that was used, whether given or estimated."""
        return self._solution.shrinkage

    def matrix(self) -> Any:
        """G, of shape (outputs, features). For the low-rank form it is built on each call."""
        return self._solution.whitening.dense().matrix.T

    def apply(self, x: Any) -> Any:
        """Whiten ``x`` by the fitted statistics.

        Args:
            x: An array whose feature axes are where the fitted data had them, counted from the
                end. There may be any number of axes before them, or none. A Dask array stays
                lazy. In every framework the result can be differentiated.

        Returns:
            An array of the library, device and floating-point dtype of ``x``. It has the same
            shape too, except that PCA puts one axis of components in place of the feature axes.

        Raises:
            ValueError: If ``x`` has other features, or holds NaN or infinity.
        """
        return self._run("x", x, inverse=False)

    def invert(self, y: Any) -> Any:
        """Undo `apply`. What lay in directions that were removed comes back as their mean."""
        return self._run("y", y, inverse=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the transform to an ``.npz`` file, which holds no pickle.

        Its ``header`` is JSON, with the ``kind``, the ``format``, the fit's ``options``, ``count``,
        ``rank``, ``shrinkage``, ``feature_shape``, and the number of ``trailing_axes`` after the
        features. The rest is float64: the flat ``mean`` and ``variances``, the map of centred rows
        x under keys that start with ``whitening_``, and the map back under ``coloring_``. The rest
        of a map's keys tell which of three forms it has::

            x @ matrix
            x @ first @ second.T
            ((z @ basis * excess) @ basis.T + z * rest) * after, for z = x * before

        Args:
            path: The file, to which no suffix is added. If saving fails, an earlier file stays.
        """
        storing.write(path, self.__getstate__())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "WhiteningTransform":
        """The transform that `save` wrote. Nothing in the file is run.

        Raises:
            ValueError: If the file is damaged or compressed, holds something else, is in a later
                format, or has an array of over 2²⁸ entries.
        """
        transform = cls.__new__(cls)
        transform.__setstate__(storing.read(path))
        return transform

    def _run(self, name: str, x: Any, *, inverse: bool, checked: bool = False) -> Any:
        given, result = (self._layout, self._whitened)[:: -1 if inverse else 1]
        x = sliceable(name, x)
        given.check(name, x.shape)
        if array_api_compat.is_dask_array(x):
            method = WhiteningTransform.invert if inverse else WhiteningTransform.apply
            return dask.map_samples(method, self, x, given, result)

        def run(chunk: Any, start: int = 0, out: Any = None) -> Any:
            xp, array, _ = source = read(name, chunk)
            if not checked:
                require_finite(name, array, start)
            mean, linear = self._place(source, inverse)
            # Multiplying straight into the result saves a pass over it.
            direct = out is not None and out.dtype == array.dtype and not given.trailing

            def function(rows: Any) -> Any:
                rows = rows if inverse else rows - mean
                if direct and isinstance(linear, maps.Dense):
                    rows = np.matmul(rows, linear.matrix, out=out.reshape(-1, result.features))
                else:
                    rows = linear.apply(xp, rows)
                if inverse:
                    rows += mean
                return rows

            return source.result(given.map(xp, function, array, result))

        if is_foreign(x):
            exact = with_exact_integers(x := as_array(name, x))
            return run(x) if exact is x else read(name, x).result(run(exact))
        y = np.empty(given.replaced(x.shape, result.shape), read(name, x[:0]).dtype)
        for index in slices(x.shape, given.axes(len(x.shape))):
            out = y[given.replaced(index, [slice(None)] * len(result.shape))]
            if not np.may_share_memory(part := run(x[index], index[0].start, out), out):
                out[...] = part
        return y

    def _place(self, like: Input, inverse: bool) -> tuple[Any, maps.Map]:
        """The mean and a map in the library, device and dtype of ``like``, kept for next time."""
        xp, array, solution = like.xp, like.array, self._solution
        concrete = xp.is_concrete(array)
        key = concrete and (type(array), array.dtype, getattr(array, "device", None))
        known = self._placed.get(inverse)
        if known and known[0] == key:
            return known[1:]
        hosted = (solution.mean, *(solution.coloring if inverse else solution.whitening))
        mean, *parts = (xp.from_numpy(part, array) for part in hosted)
        linear = maps.from_arrays(parts)
        if concrete and xp.is_concrete(mean):
            self._placed[inverse] = (key, mean, linear)
        return mean, linear

    def __repr__(self) -> str:
        return (
            f"<WhiteningTransform {self.method!r} of {self._layout.features} features, "
            f"rank {self.rank}, fitted on {self.count} samples>"
        )

    def __getstate__(self) -> dict[str, Any]:
        solution = self._solution
        plain = {"whitening": tuple(solution.whitening), "coloring": tuple(solution.coloring)}
        return {
            "format": storing.FORMAT,
            "options": asdict(self._options),
            "layout": tuple(self._layout),
            "count": self._count,
            "solution": {**solution._asdict(), **plain},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        storing.check_format("WhiteningTransform", state.get("format"))
        stored = state["solution"]
        linear = {name: maps.from_arrays(stored[name]) for name in ("whitening", "coloring")}
        parts = Options(**state["options"]), Layout(*state["layout"]), state["count"]
        WhiteningTransform.__init__(self, *parts, Solution(**{**stored, **linear}))


def check_transform(transform: Any) -> WhiteningTransform:
    """A transform as it is, or that of a fitted ``Whitener``."""
    if hasattr(type(transform), "transform_"):
        transform = transform.transform_
    if not isinstance(transform, WhiteningTransform):
        raise TypeError(
            "`transform` must be a bwref.WhiteningTransform or a bwref.sklearn.Whitener. "
            f"Received: {type(transform).__name__}"
        )
    return transform


def fit_whitening(
    data: Any,
    method: str = "zca",
    *,
    axis: int | Sequence[int] = -1,
    n_components: int | float | None = None,
    epsilon: float = 0.0,
    ddof: int = 0,
    shrinkage: float | str | None = None,
    center: bool = True,
) -> WhiteningTransform:
    """Fit, in one pass, the transform ``y = G (x − mean)`` that whitens a data set.

    For m samples of d features, ``S = xcᵀ xc / (m − ddof)``, and G is the `whitening_matrix` of
    ``Σ = (1 − α) S + (α tr S / d + ε) I``. Without ε or α, directions whose variance is within
    rounding of zero come out as zero. With fewer samples than features, ZCA and PCA never build a
    d × d matrix.

    Args:
        data: An array of any library; a ``numpy.memmap`` or other array on disk, which is read in
            slices; a Dask array, which is reduced on its scheduler; an iterable of such arrays; or
            the `Moments` of one group.
        method: ``"zca"``, ``"pca"``, or another method of `whiten`. ``"zca-cor"``,
            ``"pca-cor"`` and ``"itn-cor"`` standardize each feature first, so that the other
            arguments act on the correlation matrix.
        axis: The feature axis, or adjacent axes, such as ``(1, 2, 3)`` for whole images. Every
            position on the other axes is a sample.
        n_components: How many principal components to keep, or, between 0 and 1, what share of the
            variance. PCA gives that many outputs, by default ``min(m, d)``. The other methods
            whiten the projection on those components, and always give d.
        epsilon: The ridge ε.
        ddof: Subtracted from m in the divisor. The output has variance 1 under the same ``ddof``.
        shrinkage: α, from 0 to 1, or ``"ledoit-wolf"`` to estimate it.
        center: Whether to subtract the mean. If not, x stands for xc, so the transform is linear
            and the second moment about zero becomes the identity, as aligning EEG recordings or
            compressing a layer by its activations needs.

    Raises:
        ValueError: If the data hold NaN or infinity, differ in their features, or have fewer than
            two samples. Without centring, one is enough.

    Weak directions:
        Without ε or α, a direction comes out as zero if its variance could be the rounding of
        the data, of their products, or of the eigensolver, which is ``max(d, 64) · 2⁻⁵²`` of the
        largest. Features of unlike scales are standardized for this, so that no unit hides a
        feature. The data's rounding is that of its dtype, and in a stream of several dtypes each
        counts by its share of the samples. Float32 data of more than 256 features is multiplied in
        float32, so convert it to float64 to resolve its weakest directions. ZCA and PCA take a
        feature for constant if it deviates about 10¹⁴ times less than the median one.

        Where 32 or more features, and nine in ten, deviate within a factor of 4 of the median, they
        are taken to share a unit, as an embedding's do. Then every method takes a feature for
        constant if it deviates about 10⁵ times less, and by under 10⁻⁵. A warning names it. Another
        says if full whitening has fewer than three samples for each of 16 or more
        directions.

    Limits:
        ``min(m, d) · d`` may be at most 2²⁸. Masked entries and sparse matrices are refused. No
        gradient flows through a fit: PyTorch tensors that require one give a warning, and JAX's
        tracers and TensorFlow's recorded tensors an error. Products with the samples run in their
        own library and on their own device.

    Example:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).normal(size=(500, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> transform = fit_whitening(x[i : i + 100] for i in range(0, 500, 100))
        >>> y = transform.apply(x)
        >>> np.allclose(y.T @ y / 500, np.eye(2)), np.allclose(transform.invert(y), x)
        (True, True)

    References:
        Kessy, Lewin and Strimmer, "Optimal Whitening and Decorrelation", 2018.
        Ledoit and Wolf, "A Well-Conditioned Estimator for Large-Dimensional Covariance
        Matrices", 2004.
    """
    options = Options(method, n_components, epsilon, ddof, shrinkage, center)
    return from_summary(summarize(data, options, axis), options)


def from_summary(summary: Summary, options: Options) -> WhiteningTransform:
    return WhiteningTransform(options, summary.layout, summary.count, derive_maps(summary, options))
