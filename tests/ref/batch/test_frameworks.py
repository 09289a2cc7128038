"""bwref's public functions on JAX and PyTorch arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bwref
from tests.support import oracle
from tests.support.oracle import DEFAULT, METHODS, assert_close
from tests.support.versions import jax_float64


def everything(x, dy, method):
    y, pullback = bwref.whiten_vjp(x, method, group_size=4)
    estimator = bwref.RunningEstimator(method, group_size=4, momentum=0)
    state = estimator.update(estimator.init(x), x)
    _, mean, covariance = bwref.moments(x)
    return {
        "y": y,
        "dx": pullback(dy),
        "whitened": bwref.whiten(x, method, group_size=4),
        "inferred": estimator.whiten(state, x),
        "matrix": bwref.whitening_matrix(covariance[0], method),
        "colored": bwref.color(bwref.scale_shift(x, mean), covariance[0], np.arange(6)),
    }


# JAX compiles for seconds, and the Keras layer's tests give it every method.
CASES = [
    *(("torch", method, dtype) for method in METHODS for dtype in ("float32", "float64")),
    ("jax.jit", DEFAULT, "float32"),
    ("jax.jit", "zca", "float64"),
]


@pytest.mark.parametrize(("library", "method", "dtype"), CASES)
@pytest.mark.slow
def test_results_stay_in_their_library(rng, library, method, dtype):
    tolerance = 2e-4 if dtype == "float32" else 1e-7
    x, dy = oracle.correlated(rng, (40, 6)).astype(dtype), rng.normal(size=(40, 6)).astype(dtype)
    with jax_float64(dtype == "float64"):
        if library == "torch":
            given = torch.asarray(x)
            results = everything(given, torch.asarray(dy), method)
        else:
            given = jnp.asarray(x)
            results = jax.jit(everything, static_argnums=2)(given, jnp.asarray(dy), method)
    assert {(type(r), r.dtype) for r in results.values()} == {(type(given), given.dtype)}

    covariance = oracle.covariance_of(x)
    for name in ("y", "whitened", "inferred"):
        assert_close(results[name].tolist(), oracle.whiten(x, method, group_size=4), tolerance)
    assert_close(results["matrix"].tolist(), oracle.whitening_matrix(covariance, method), tolerance)
    assert_close(results["colored"].tolist(), x * x.mean(0) @ covariance + np.arange(6), tolerance)
    loss = lambda x: np.sum(dy * oracle.whiten(x, method, group_size=4))  # noqa: E731
    oracle.assert_gradient(results["dx"].tolist(), loss, x, tolerance)


@pytest.mark.parametrize("xp", [jnp, torch])
def test_integer_and_bfloat16_input(rng, xp):
    x = rng.integers(0, 100, size=(30, 3))
    assert_close(bwref.whiten(xp.asarray(x), "zca").tolist(), oracle.whiten(x, "zca"), 1e-5)
    y = bwref.whiten(xp.asarray(x, dtype=xp.bfloat16), "zca")
    assert y.dtype == xp.bfloat16
    assert_close(y.tolist(), oracle.whiten(x, "zca"), 1e-2)


@pytest.mark.parametrize(
    ("xp", "grad", "vmap"), [(jnp, jax.grad, jax.vmap), (torch, torch.func.grad, torch.func.vmap)]
)
@pytest.mark.slow
def test_the_frameworks_differentiate_zca_at_tied_eigenvalues(rng, xp, grad, vmap):
    x = np.stack([oracle.with_spectrum(rng, 20, np.ones(4)) for _ in range(2)])
    dy = rng.normal(size=(20, 4))
    weights = xp.asarray(dy, dtype=xp.float32)
    gradients = vmap(grad(lambda x: (weights * bwref.whiten(x, "zca")).sum()))
    for gradient, batch in zip(gradients(xp.asarray(x, dtype=xp.float32)), x, strict=True):
        oracle.assert_gradient(
            gradient.tolist(), lambda x: np.sum(dy * oracle.whiten(x, "zca")), batch, 1e-5
        )


def test_no_covariance_raises_or_under_jit_gives_nan():
    indefinite = jnp.array([[1.0, 2.0], [2.0, 1.0]])
    for matrix in (indefinite, torch.tensor(indefinite.tolist())):
        with pytest.raises(ValueError, match="`covariance` must be symmetric"):
            bwref.whitening_matrix(matrix, "zca")
    assert jnp.isnan(jax.jit(lambda m: bwref.whitening_matrix(m, "zca"))(indefinite)).all()
