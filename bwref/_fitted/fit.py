"""Fitting a whitening transform to a data set."""

from collections.abc import Sequence
from typing import Any

from bwref._fitted.options import Options
from bwref._fitted.solvers import derive_maps
from bwref._fitted.sources import summarize
from bwref._fitted.summary import Summary
from bwref._fitted.transform import WhiteningTransform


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
        constant if it deviates about 10⁵ times less, and a warning names it. Another warning says
        if full whitening has fewer than three samples for each of 16 or more directions.

    Limits:
        ``min(m, d) · d`` may be at most 2²⁸. Masked entries and sparse matrices are refused. No
        gradient flows through a fit: PyTorch tensors that require one give a warning, and JAX's
        tracers an error. Products with the samples run in their own library and on their own
        device.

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
