"""`bwref.reference` is the other tests' oracle, so here it is checked against outside ones."""

import ast
import inspect

import array_api_strict
import jax
import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from bwref import reference
from tests.support import oracle
from tests.support.oracle import ALL_METHODS, ESTIMATES, assert_close, authors
from tests.support.versions import jax_float64

AUTHORS = authors()
SETTINGS = {name: AUTHORS[name] for name in ("group_size", "epsilon", "iterations")}
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def by_scipy(covariance, method, iterations=5):
    """Each G by another route than the reference takes."""
    if method.endswith("-cor"):
        deviations = np.sqrt(np.diag(covariance))
        correlation = covariance / np.outer(deviations, deviations)
        return by_scipy(correlation, method.removesuffix("-cor"), iterations) / deviations
    if method == "bn":
        return scipy.linalg.inv(scipy.linalg.sqrtm(np.diag(np.diag(covariance))))
    if method == "zca":
        return scipy.linalg.inv(scipy.linalg.sqrtm(covariance).real)
    if method == "cholesky":
        factor = scipy.linalg.cholesky(covariance, lower=True)
        return scipy.linalg.solve_triangular(factor, np.eye(len(factor)), lower=True)
    _, values, rows = scipy.linalg.svd(covariance)
    if method == "pca":
        signs = [np.sign(row[np.argmax(np.abs(row).round(12))]) for row in rows]
        return np.diag(signs / np.sqrt(values)) @ rows
    gains = np.ones_like(values)  # ItN takes Newton's steps on each eigenvalue by itself.
    for _ in range(iterations):
        gains = (3 * gains - gains**3 * values / values.sum()) / 2
    return rows.T * gains @ rows / np.sqrt(values.sum())


@pytest.mark.parametrize("method", ALL_METHODS)
@given(
    rng=generators, features=st.integers(1, 12), size=st.integers(1, 13), steps=st.integers(1, 6)
)
def test_it_agrees_with_scipy(method, rng, features, size, steps):
    x = oracle.correlated(rng, (50, features))
    parts = oracle.blocks(np.atleast_2d(np.cov(x.T, ddof=0)) + 0.01 * np.eye(features), size)
    whitening = scipy.linalg.block_diag(*(by_scipy(part, method, steps) for part in parts))
    y = reference.whiten(x, method, group_size=size, epsilon=0.01, iterations=steps)
    assert_close(y, (x - x.mean(0)) @ whitening.T, 1e-9)


@pytest.mark.parametrize(
    ("rows", "shrinkage", "kept"), [(9, 0.25, 0.75), (36, "auto", 0.75), (4, "auto", 1 / 7)]
)
def test_shrinkage_scales_only_the_correlations(rng, rows, shrinkage, kept):
    x = oracle.correlated(rng, (rows, 3))
    layer = reference.BatchWhitening("zca", epsilon=0, shrinkage=shrinkage)
    expected = np.cov(x.T, ddof=0) * np.where(np.eye(3), 1, kept)
    assert_close(layer.covariance((x - x.mean(0)).T), expected, 1e-12)


@pytest.mark.parametrize("method", ALL_METHODS)
@given(rng=generators, size=st.integers(1, 7), shrinkage=st.sampled_from([0, 0.3, "auto"]))
def test_the_backward_pass_agrees_with_finite_differences(method, rng, size, shrinkage):
    x, dy = oracle.correlated(rng, (30, 6)), rng.normal(size=(30, 6)) + 1
    settings = {"group_size": size, "shrinkage": shrinkage}
    dx = reference.BatchWhitening(method, **settings).backward(x.T, dy.T).T
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, method, **settings), x, 1e-6, 1)


@pytest.fixture(params=["numpy", "strict", "jax", "torch"])
def array(request):
    """Makes a float64 array of each library."""
    modules = {"numpy": np, "strict": array_api_strict, "jax": jax.numpy, "torch": torch}
    with jax_float64():
        yield lambda values: modules[request.param].asarray(np.ascontiguousarray(values))


@pytest.mark.parametrize("method", ["zca", "cholesky", "itn"])
def test_it_gives_the_authors_outputs_and_gradients(array, method):
    x, layer = AUTHORS["batches"][0], reference.BatchWhitening(method, **SETTINGS)
    y = reference.whiten(array(x), method, **SETTINGS)
    assert type(y) is type(array(x))
    assert_close(y, AUTHORS[f"{method}_y"], 1e-9)
    assert_close(
        layer.backward(array(x.T), array(AUTHORS["dy"].T)).T, AUTHORS[f"{method}_dx"], 1e-9
    )


def test_it_gives_the_authors_pca_up_to_sign(array):
    y = np.asarray(reference.whiten(array(AUTHORS["batches"][0]), "pca", **SETTINGS))
    assert_close(y * np.sign(np.sum(y * AUTHORS["pca_y"], axis=0)), AUTHORS["pca_y"], 1e-9)


@pytest.mark.parametrize("estimate", ESTIMATES)
@pytest.mark.parametrize("method", ["zca", "cholesky", "itn"])
def test_it_gives_the_authors_inference_with_both_recoveries(array, rng, method, estimate):
    layer = reference.BatchWhitening(method, estimate, weight=1 - AUTHORS["momentum"], **SETTINGS)
    population = reference.initial_population(held_out := array(AUTHORS["held_out"].T))
    for batch in AUTHORS["batches"]:
        _, population = layer(array(batch.T), population, training=True)
    white, (scale, shift) = AUTHORS[f"{method}_{estimate}_inference"], rng.normal(size=(2, 10))
    coloring = rng.normal(size=(10, 10))
    for weight, expected in ((scale, white * scale), (coloring, white @ coloring.T)):
        y, after = layer(held_out, population, False, array(weight), array(shift))
        assert_close(y.T, expected + shift, 1e-9)
        assert after is population


def test_the_measures_of_stochasticity_by_hand(array):
    # Centring moves the sample 4 to 2 beside a 0, and to 1 beside a 2: half a unit each way.
    batches = [array([[0.0]]), array([[2.0]])]
    assert (
        float(reference.snd(lambda x: x - (x[:1, :] + x[1:, :]) / 2, array([4.0]), batches)) == 0.5
    )
    deviation, normalized = reference.diversity([array([[3.0]]), array([[-4.0]])])
    assert_close([deviation, normalized], [[[3.5]], [[0.7]]], 1e-12)


def test_the_steered_weight_hurries_under_drift_and_rests_under_noise(array, rng):
    def last_weight(speed, rows):
        steer, identity = reference.SteeredWeight(), array(np.eye(8))
        means = rng.normal(size=(200, 8)) + speed * np.arange(200)[:, None]
        return [steer(array(mean), identity, identity, rows) for mean in means][-1]

    assert (last_weight(1, 1000), last_weight(0, 1000)) == (1, 0.1)
    assert last_weight(0, 10) < 0.05


def test_it_is_short_and_stands_alone():
    source = inspect.getsource(reference)
    imports = [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert not [x for x in imports if "bwref" in ast.unparse(x) or "numpy" in ast.unparse(x)]
    assert len(source.splitlines()) <= 350
