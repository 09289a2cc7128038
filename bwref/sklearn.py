"""Whitening as a scikit-learn transformer. Only this module needs scikit-learn."""

from dataclasses import asdict, dataclass
from typing import Any

import array_api_compat
import numpy as np

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        OneToOneFeatureMixin,
        TransformerMixin,
    )
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "bwref.sklearn needs scikit-learn 1.6 or later: in a clone, run `pip install '.[sklearn]'`"
    ) from error

from bwref._arrays.checks import refuse
from bwref._arrays.inputs import refuse_unfittable
from bwref._fitted import sources
from bwref._fitted.covariance import covariance_to_whiten
from bwref._fitted.options import Options
from bwref._fitted.storing import FORMAT, check_format
from bwref._fitted.summary import Summary
from bwref._fitted.transform import WhiteningTransform, from_summary

__all__ = ["Whitener"]

# Numbers are converted and checked slice by slice, so that a memmap is never copied whole.
_CHECKS = {"dtype": "numeric", "ensure_all_finite": False}


@dataclass
class _Fit:
    """What has been seen. It is solved on first use, so a stream costs one decomposition."""

    options: Options
    summary: Summary
    transform: WhiteningTransform | None = None

    @property
    def solvable(self) -> bool:
        return self.summary.count >= self.options.least_samples

    def solved(self) -> WhiteningTransform:
        if self.transform is None:
            self.transform = from_summary(self.summary, self.options)
        return self.transform


class Whitener(TransformerMixin, BaseEstimator):
    """Centres and decorrelates features, as `bwref.fit_whitening` does: ``y = G (x − mean)``.

    ``X`` has shape (samples, features). It may be a DataFrame, a ``numpy.memmap``, which is read
    in slices, or a Dask array, which is fitted in one pass and transformed lazily. A chunk that
    ``partial_fit`` refuses leaves the fit as it was, and a pickled fit can be continued.

    Args:
        method: ``"zca"``, ``"pca"``, ``"cholesky"``, ``"bn"`` or ``"itn"``; or ``"zca-cor"``,
            ``"pca-cor"`` or ``"itn-cor"``, which standardize each feature first.
        n_components: How many principal components to keep, or, between 0 and 1, what share of the
            variance. PCA gives that many columns, and the other methods one for each feature.
        epsilon: The ridge on the diagonal of the covariance.
        ddof: The covariance's divisor is the number of samples less this. With 1, ``"pca"`` equals
            ``PCA(whiten=True)`` up to each column's sign.
        shrinkage: The weight of a multiple of the identity in the covariance, from 0 to 1, or
            ``"ledoit-wolf"`` to estimate it.
        center: Whether to subtract the mean. If not, the second moment about zero is whitened.

    Attributes:
        n_features_in_: The number of features.
        feature_names_in_: Their names, if ``X`` had any.
        n_samples_seen_: The number of samples so far.

    Example:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).normal(size=(500, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> y = Whitener().partial_fit(x[:100]).partial_fit(x[100:]).transform(x)
        >>> np.allclose(y.T @ y / 500, np.eye(2))
        True
    """

    def __init__(
        self,
        method: str = "zca",
        *,
        n_components: int | float | None = None,
        epsilon: float = 0.0,
        ddof: int = 0,
        shrinkage: float | str | None = None,
        center: bool = True,
    ) -> None:
        self.method = method
        self.n_components = n_components
        self.epsilon = epsilon
        self.ddof = ddof
        self.shrinkage = shrinkage
        self.center = center

    def fit(self, X: Any, y: Any = None) -> "Whitener":
        """Fit to ``X`` alone. If it is refused, an earlier fit stays."""
        self._learn(X, resume=False)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> "Whitener":
        """Add the samples of ``X``, however few. If it is refused, nothing changes."""
        self._learn(X, resume=True)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """`fit` and `transform`, checking ``X`` only once."""
        X = self._learn(X, resume=False)
        return self.transform_._run("X", X, inverse=False, checked=True)

    def transform(self, X: Any) -> Any:
        """Whiten ``X``. Floating-point dtypes are kept, and integers become float64."""
        return self.transform_._run("X", self._validate(X, reset=False), inverse=False)

    def inverse_transform(self, X: Any) -> Any:
        """Undo `transform`. What lay in directions that were removed comes back as their mean."""
        transform = self.transform_
        X = X if _is_lazy(X) else check_array(X, estimator=self, input_name="X", **_CHECKS)
        return transform._run("X", X, inverse=True)

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """``whitener0``, ``whitener1``, … for PCA, and otherwise the features' own names."""
        check_is_fitted(self)
        rotates = self._fit.options.rotates
        mixin = ClassNamePrefixFeaturesOutMixin if rotates else OneToOneFeatureMixin
        return mixin.get_feature_names_out(self, input_features)

    @property
    def transform_(self) -> WhiteningTransform:
        """The fitted transform, which needs no scikit-learn."""
        check_is_fitted(self)
        if not self._fit.solvable:
            raise NotFittedError(
                f"This Whitener has seen {self.n_samples_seen_} of the "
                f"{self._fit.options.least_samples} samples that it needs. Give it more."
            )
        return self._fit.solved()

    @property
    def mean_(self) -> Any:
        """Shape (features,). It is zero with ``center=False``."""
        return self.transform_.mean

    @property
    def explained_variance_(self) -> Any:
        """The transform's ``variances``."""
        return self.transform_.variances

    @property
    def explained_variance_ratio_(self) -> Any:
        """Each of those variances as a share of all the features' variance."""
        variances = self.explained_variance_
        total = covariance_to_whiten(self._fit.summary, self._fit.options).variances.sum()
        return variances / (total or 1)

    @property
    def n_components_(self) -> int:
        """The number of columns that `transform` gives."""
        return self.transform_._whitened.features

    @property
    def components_(self) -> Any:
        """PCA's axes, as rows of length 1, or of zeros for a direction that was removed.

        For ``"pca-cor"`` they are those of the standardized features.
        """
        coloring, options = self.transform_._solution.coloring, self._fit.options
        if not options.rotates:
            raise AttributeError(
                f"Only PCA has `components_`, and this is {options.method!r}. Its matrix is "
                "`transform_.matrix()`."
            )
        axes = coloring.dense().matrix / covariance_to_whiten(self._fit.summary, options).scale
        lengths = np.linalg.norm(axes, axis=1, keepdims=True)
        return axes / np.where(lengths > 0, lengths, 1)

    @property
    def rank_(self) -> int:
        """How many directions neither ``n_components`` nor the rank cutoff removed."""
        return self.transform_.rank

    @property
    def shrinkage_(self) -> float:
        """The shrinkage that was used, whether given or estimated."""
        return self.transform_.shrinkage

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _learn(self, X: Any, *, resume: bool) -> Any:
        options = Options(
            self.method, self.n_components, self.epsilon, self.ddof, self.shrinkage, self.center
        )
        before = dict(vars(self))
        earlier = self._fit.summary if resume and "_fit" in before else None
        try:
            X = self._validate(X, reset=earlier is None)
            fit = _Fit(options, sources.add(earlier, "X", X, options))
            if not resume:
                fit.solved()
        except BaseException:
            # Validation has already recorded the refused input's features.
            self.__dict__ = before
            raise
        self._fit: _Fit = fit
        self.n_samples_seen_ = fit.summary.count
        return X

    def _validate(self, X: Any, *, reset: bool) -> Any:
        return validate_data(self, X, reset=reset, skip_check_array=_is_lazy(X), **_CHECKS)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32", "float16"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_format": FORMAT}
        if fit := state.get("_fit"):
            # Solved now, so that no later release or other machine can choose other axes.
            transform = fit.solved() if fit.solvable else None
            state["_fit"] = (asdict(fit.options), fit.summary.state(), transform)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"center": True, **state}  # Format 1 lacks it.
        check_format("Whitener", state.pop("_format", None))
        if "_fit" in state:
            options, summary, transform = state["_fit"]
            state["_fit"] = _Fit(Options(**options), Summary.from_state(summary), transform)
        super().__setstate__(state)


def _is_lazy(X: Any) -> bool:
    """Whether ``X`` is a Dask array, which scikit-learn's own checks would compute."""
    refuse_unfittable("X", X)
    lazy = bool(array_api_compat.is_dask_array(X))
    if lazy and X.ndim != 2:
        raise refuse("X.shape", X.shape, "(samples, features)")
    return lazy
