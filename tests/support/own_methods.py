"""Methods as a user would register them."""

import pytest

import bwref
from bwref.internal import METHODS


def cholesky(xp, covariance):
    return xp.linalg.inv(xp.linalg.cholesky(covariance))


def cholesky_backward(xp, covariance, whitening, d_whitening):
    transposed = xp.matrix_transpose(whitening)
    inner = d_whitening @ transposed
    return -transposed @ (xp.tril(inner) - 0.5 * inner * xp.eye(inner.shape[-1])) @ whitening


def zca(xp, covariance):
    values, vectors = xp.linalg.eigh(covariance)
    return xp.matmul(vectors / xp.sqrt(values)[..., None, :], xp.matrix_transpose(vectors))


def bn(xp, covariance):
    """Batch normalization the long way round, through the rest of ``xp``."""
    size = covariance.shape[-1]
    variances = xp.minimum(xp.maximum(xp.abs(xp.linalg.diagonal(covariance)), 0.0), 1e30)
    one = xp.linalg.trace(covariance) / xp.sum(variances, axis=-1)
    one = one[..., None] * xp.max(variances, axis=-1, keepdims=True)
    one = one / -xp.min(-variances, axis=-1, keepdims=True)
    gains = one * xp.exp(-0.5 * xp.log(variances))
    return xp.where(xp.eye(size, dtype=covariance.dtype) > 0, gains[..., None], 0.0)


def with_arguments(xp, covariance):
    """Cholesky again, through the optional arguments and with plain numbers."""
    lower = xp.matrix_transpose(xp.linalg.cholesky(covariance, upper=True))
    lower = xp.tril(lower, k=-1) + xp.eye(lower.shape[-1]) * lower
    return xp.linalg.inv(lower) * xp.sqrt(2.0) / xp.exp(xp.log(xp.maximum(2, 1.0)) / 2)


@pytest.fixture(autouse=True, scope="module")
def registered():
    """They exist for the tests of a file that imports this, and for no others."""
    before = set(METHODS)
    bwref.register_method("own-cd", cholesky)
    bwref.register_method("own-cd-by-hand", cholesky, cholesky_backward)
    bwref.register_method("own-zca", zca)
    bwref.register_method("own-bn", bn)
    bwref.register_method("own-arguments", with_arguments)
    yield
    for name in set(METHODS) - before:
        del METHODS[name]


SAME_AS = {
    "own-cd": "cholesky",
    "own-cd-by-hand": "cholesky",
    "own-zca": "zca",
    "own-zca-cor": "zca-cor",
    "own-bn": "bn",
    "own-arguments": "cholesky",
}
"""For each, the oracle's name of the same method."""
