"""`Whitener` as scikit-learn's users expect it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from bwref.sklearn import Whitener
from tests.support import fitted_oracle as reference
from tests.support.fitted_oracle import METHODS, skewed
from tests.support.oracle import assert_close


@pytest.mark.filterwarnings("ignore:Skipping check check_array_api_input")
@pytest.mark.parametrize(
    "whitener",
    [*map(Whitener, METHODS), Whitener("zca-cor", epsilon=0.1, ddof=1, shrinkage="ledoit-wolf")],
    ids=repr,
)
def test_check_estimator(whitener):
    results = estimator_checks.check_estimator(whitener, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
    ],
)
@pytest.mark.parametrize("method", ["zca", "pca"])
def test_checks_that_check_estimator_leaves_out(method, check):
    check("Whitener", Whitener(method))


@pytest.mark.parametrize("solver", ["full", "covariance_eigh"])
@pytest.mark.parametrize("n_components", [None, 5])
def test_pca_is_scikit_learns(rng, n_components, solver):
    x, new = skewed(rng, 300, 20), rng.normal(size=(9, 20))
    pca = PCA(n_components, whiten=True, svd_solver=solver).fit(x)
    whitener = Whitener("pca", n_components=n_components, ddof=1).fit(x)
    np.testing.assert_allclose(whitener.transform(new), pca.transform(new), rtol=0, atol=1e-9)
    assert_close(whitener.explained_variance_, pca.explained_variance_, 1e-12)
    assert_close(whitener.mean_, pca.mean_, 1e-12)


@pytest.mark.parametrize("method", ["zca", "pca"])
def test_cor_is_standard_scaler_first(rng, method):
    x, settings = skewed(rng, 50, 4), {"epsilon": 0.1, "shrinkage": "ledoit-wolf"}
    expected = make_pipeline(StandardScaler(), Whitener(method, **settings)).fit_transform(x)
    assert_close(Whitener(f"{method}-cor", **settings).fit_transform(x), expected, 1e-10)


def test_data_frames(rng):
    frame = pd.DataFrame(skewed(rng, 20, 3), columns=list("abc"), index=range(100, 120))
    zca = Whitener().set_output(transform="pandas")
    y = zca.fit_transform(frame)
    assert (list(y.columns), list(y.index)) == (list("abc"), list(frame.index))
    assert_close(zca.inverse_transform(y), frame, 1e-12)
    pca = Whitener("pca", n_components=2).set_output(transform="pandas").fit(frame)
    assert list(pca.transform(frame).columns) == ["whitener0", "whitener1"]
    with pytest.raises(ValueError, match="feature names should match"):
        zca.partial_fit(frame[list("bac")])


def test_a_search_over_a_pipeline_finds_the_quiet_component(rng):
    x = rng.normal(size=(200, 3)) * [100, 10, 0.01]
    pipeline = make_pipeline(Whitener("pca"), LogisticRegression())
    search = GridSearchCV(pipeline, {"whitener__n_components": [1, 2, 3]}).fit(x, x[:, 2] > 0)
    assert search.best_params_ == {"whitener__n_components": 3}
    assert search.best_score_ > 0.95


@pytest.mark.parametrize("seen", [2, 20])
@pytest.mark.parametrize("call", ["partial_fit", "fit"])
def test_a_rejected_chunk_changes_nothing(rng, call, seen):
    x = skewed(rng, 40, 4)
    whitener = Whitener(shrinkage="ledoit-wolf").partial_fit(x[:seen])
    for bad in (np.full((5, 4), np.nan), np.full((1, 7), np.inf), [["a"] * 4], x[0]):
        with pytest.raises(ValueError, match=r"NaN|features|strings|2D"):
            getattr(whitener, call)(bad)
    assert (whitener.n_samples_seen_, whitener.n_features_in_) == (seen, 4)
    y = whitener.partial_fit(x[seen:]).transform(x)
    assert_close(y, reference.whiten(x, x, "zca", shrinkage="ledoit-wolf"), 1e-10)


def test_use_before_fitting(rng):
    whitener, x = Whitener(), rng.normal(size=(5, 2))
    with pytest.raises(ValueError, match="NaN"):
        whitener.partial_fit(x * np.nan)
    for use in (whitener.transform, whitener.inverse_transform):
        with pytest.raises(NotFittedError, match="not fitted"):
            use(x)
    assert not hasattr(whitener, "mean_")
    with pytest.raises(NotFittedError, match="1 of the 2 samples"):
        whitener.partial_fit(x[:1]).transform(x)


def test_a_stream_is_decomposed_once_for_each_use_after_new_samples(rng, monkeypatch):
    calls, eigh = [], np.linalg.eigh
    monkeypatch.setattr("bwref.internal.Namespace.eigh", lambda _, a: calls.append(1) or eigh(a))
    x, whitener = skewed(rng, 100, 3), Whitener()
    for end in (50, 100):
        for chunk in np.split(x[end - 50 : end], 5):
            whitener.partial_fit(chunk)
        for _ in range(2):
            assert_close(whitener.transform(x), reference.whiten(x[:end], x, "zca"), 1e-10)
    assert len(calls) == 2


def test_parameters_take_effect_at_the_next_fit(rng):
    x = skewed(rng, 40, 3)
    whitener = Whitener().partial_fit(x[:20]).set_params(method="pca")
    assert_close(whitener.transform(x), reference.whiten(x[:20], x, "zca"), 1e-10)
    assert_close(whitener.partial_fit(x[20:]).transform(x), reference.whiten(x, x, "pca"), 1e-10)
    with pytest.raises(ValueError, match="from the first chunk on"):
        whitener.set_params(shrinkage="ledoit-wolf").partial_fit(x)
    assert whitener.fit(x[:9]).n_samples_seen_ == 9


@pytest.mark.parametrize("seen", [0, 1, 3, 20])
def test_a_stream_resumes_from_a_pickle(rng, seen):
    x, whitener = skewed(rng, 40, 5), Whitener("zca-cor", shrinkage="ledoit-wolf")
    if seen:
        whitener.partial_fit(x[:seen])
    resumed = pickle.loads(pickle.dumps(whitener)).partial_fit(x[seen:])
    assert_close(resumed.transform(x), clone(whitener).fit_transform(x), 1e-10)


@pytest.mark.parametrize("method", ["pca", "pca-cor"])
@pytest.mark.parametrize("count", [None, 3, 0.9])
def test_it_has_the_attributes_of_pca(rng, method, count):
    x = rng.normal(size=(100, 6)) @ rng.normal(size=(6, 6)) * [1, 30, 1, 2, 1, 1]
    ours = Whitener(method, n_components=count).fit(x)
    theirs = PCA(count, svd_solver="full").fit(x / x.std(axis=0) if "cor" in method else x)
    assert ours.n_components_ == theirs.n_components_
    assert_close(ours.components_, theirs.components_, 1e-9)
    assert_close(ours.explained_variance_ratio_, theirs.explained_variance_ratio_, 1e-9)
    assert not hasattr(Whitener("zca").fit(x), "components_")
