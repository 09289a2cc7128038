"""bwref on batches that break careless whitening code."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

import bwref
from bwref.internal import Namespace
from tests.support import fused, hard_inputs, oracle
from tests.support.hard_inputs import CHECKS, EPSILON, assert_bounded, randn
from tests.support.oracle import METHODS, assert_close
from tests.support.strategies import degenerate_batches

pytestmark = [
    pytest.mark.filterwarnings("ignore:A batch of"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def whitener(method, epsilon=EPSILON, iterations=5):
    def whiten(x, dy=None):
        x = x.astype(np.float32)
        y, pullback = bwref.whiten_vjp(x, method, epsilon=epsilon, iterations=iterations)
        return y, pullback(np.cos(np.arange(x.size)).reshape(x.shape) if dy is None else dy)

    return whiten


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_hard_input(library, method, check, monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", "portable")  # The fused passes have folders of their own.
    check(fused.whitener(library.asarray, method), method, wide=True)


@pytest.mark.parametrize("iterations", [12, 20, 30])
def test_itn_converges_to_zca(rng, iterations):
    hard_inputs.assert_converges(whitener("itn", iterations=iterations), iterations)


@pytest.mark.parametrize(
    ("method", "iterations"), [*((m, 5) for m in METHODS), ("itn", 8), ("itn", 40)]
)
@settings(max_examples=max(100, settings.default.max_examples))
@given(
    x=degenerate_batches(st.sampled_from([1, 2, 3, 17, 200, 5000]), st.integers(1, 64)),
    epsilon=st.sampled_from([1e-3, 1e-5, 1e-12]),
)
def test_degenerate_batches(method, iterations, x, epsilon):
    assert_bounded(x, *whitener(method, epsilon, iterations)(x), epsilon)


@pytest.mark.parametrize("method", METHODS)
def test_many_samples_of_few_values(method):
    # Their rounding errors add up instead of cancelling.
    x = 1e4 * np.tile(randn(3, 16), (100_000, 1))
    assert_bounded(x, *whitener(method)(x))


@pytest.fixture(params=["rounded", "truncated"])
def tf32(monkeypatch, request):
    """Products keep ten bits of their float32 operands' mantissas, as on a GPU."""

    def cut(x):
        if x.dtype != np.float32:
            return x
        half = 0x1000 if request.param == "rounded" else 0
        return ((np.ascontiguousarray(x).view(np.uint32) + half) & 0xFFFFE000).view(np.float32)

    monkeypatch.setenv("BWREF_KERNELS", "portable")
    monkeypatch.setattr(Namespace, "tf32", True)
    monkeypatch.setattr(Namespace, "matmul", lambda _, a, b: cut(a) @ cut(b), raising=False)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=max(50, settings.default.max_examples))
@given(x=degenerate_batches(st.sampled_from([2, 17, 200, 5000]), st.integers(1, 64)))
def test_degenerate_batches_under_emulated_tf32(tf32, method, x):
    assert_bounded(x, *whitener(method)(x))


@pytest.mark.parametrize("method", ["zca", "cholesky", "itn"])
def test_ordinary_batches_under_emulated_tf32(tf32, rng, method):
    x, dy = oracle.correlated(rng, (512, 16)), rng.normal(size=(512, 16))
    y, dx = whitener(method)(x, dy)
    expected = oracle.whiten(x, method, epsilon=EPSILON)
    assert 1e-5 < np.abs(y - expected).max() / np.abs(expected).max() < 3e-3
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, method, epsilon=EPSILON), x, 1e-2)


@pytest.mark.parametrize("side", [4, 8, 12])
@pytest.mark.parametrize("method", ["zca", "cholesky"])
def test_photo_patches_under_emulated_tf32(tf32, method, side):
    photo = load_sample_image("china.jpg") / 255
    x = extract_patches_2d(photo, (side, side), max_patches=4000, random_state=0).reshape(4000, -1)
    expected = oracle.whiten(x, method, epsilon=EPSILON)
    error = np.linalg.norm(whitener(method)(x)[0] - expected) / np.linalg.norm(expected)
    assert error < 0.02


@pytest.fixture
def by_products(monkeypatch):
    monkeypatch.setattr(Namespace, "avoids_eigh", lambda self, size: True)
    monkeypatch.delattr(Namespace, "eigh")


@pytest.mark.parametrize("check", CHECKS)
def test_zca_by_products_on_hard_input(by_products, check):
    check(whitener("zca"), "zca", wide=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@settings(max_examples=max(100, settings.default.max_examples))
@given(x=degenerate_batches(st.sampled_from([1, 2, 3, 17, 200]), st.integers(1, 64)))
def test_zca_by_products_on_degenerate_batches(by_products, dtype, x):
    y, pullback = bwref.whiten_vjp(x.astype(dtype), "zca", epsilon=0)
    assert_bounded(x, y, pullback(np.cos(x)), epsilon=0)


@pytest.mark.parametrize("condition", [1, 1e3, 1e6])
def test_zca_by_products_is_exact(by_products, rng, condition):
    x, dy = oracle.with_spectrum(rng, 200, np.geomspace(1, condition, 24)), randn(200, 24)
    y, pullback = bwref.whiten_vjp(x, "zca")
    assert_close(y, oracle.whiten(x, "zca"), 1e-13 * condition)
    oracle.assert_gradient(pullback(dy), oracle.loss_near(x, dy, "zca"), x, 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_no_ridge_on_a_dead_feature(method):
    x = randn(50, 4) * [1, 0, 2, 3]
    y, dx = whitener(method, epsilon=0)(x)
    assert_bounded(x, y, dx, epsilon=0)
    if method != "itn":
        assert_close(np.sort(y.var(axis=0)), [0, 1, 1, 1], 1e-4)


def inference_variance(method, batches, held_out, **settings):
    estimator = bwref.RunningEstimator(method, estimate="whitening", **settings)
    state = estimator.init(held_out)
    for batch in batches:
        state = estimator.update(state, batch)
    return estimator.whiten(state, held_out).var(axis=0).mean()


@pytest.mark.parametrize("last", [1, 2, 5, 16, 17, 24])
@pytest.mark.parametrize("method", METHODS)
def test_a_short_batch_leaves_the_average_of_g_usable(rng, method, last):
    x = oracle.with_spectrum(rng, 4096 + last, np.geomspace(0.5, 8, 16))
    batches = np.split(x, range(128, 4097, 128))
    without, with_it = (inference_variance(method, b, x) for b in (batches[:-1], batches))
    assert with_it == pytest.approx(without, rel=0.25)


def test_if_every_batch_is_short_g_is_still_their_average(rng):
    batches, held_out = rng.normal(size=(200, 8, 16)), rng.normal(size=(500, 16))
    average = np.eye(16)
    for batch in batches:
        matrix = oracle.whitening_matrix(oracle.covariance_of(batch) + 1e-3 * np.eye(16), "zca")
        average = 0.9 * average + 0.1 * matrix
    expected = (held_out @ average.T).var(axis=0).mean()
    assert inference_variance("zca", batches, held_out) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["zca", "cholesky"])
@pytest.mark.parametrize("data", ["a dead feature", "low rank", "a ragged group", "a weak feature"])
def test_nor_does_a_direction_without_variance_hide_a_short_batch(rng, method, data):
    mixing = {
        "a dead feature": np.diag([4] * 15 + [0]),
        "low rank": rng.normal(size=(4, 16)),
        "a ragged group": 30 * np.eye(20),
        "a weak feature": np.diag([100] * 15 + [0.1]),
    }[data]
    x = rng.normal(size=(128 * 80 + 1, len(mixing))) @ mixing
    batches = np.split(x, range(128, len(x), 128))
    without, with_it = (
        inference_variance(method, b, x, group_size=16) for b in (batches[:-1], batches)
    )
    assert with_it == pytest.approx(without, rel=0.25)
