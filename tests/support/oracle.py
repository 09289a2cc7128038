"""`bwref.reference` for arrays of any rank and dtype, finite differences, and data to test on."""

from pathlib import Path

import numpy as np
import scipy.linalg

from bwref import reference

PAPER_METHODS = ("bn", "pca", "zca", "cholesky", "itn")
DEFAULT = "itn-cor"
METHODS = (*PAPER_METHODS, DEFAULT)
# For tests that pay for a trace. The default runs every operation that "itn" does.
TRACED_METHODS = tuple(method for method in METHODS if method != "itn")
ALL_METHODS = (*METHODS, "zca-cor", "pca-cor")
EXACT_METHODS = ("pca", "zca", "cholesky")
ESTIMATES = ("covariance", "whitening")
DATA = Path(__file__).parents[1] / "stored" / "data"


def authors():
    """The reference file, with its inputs in float64."""
    with np.load(DATA / "authors_layers.npz") as file:
        return {k: v.item() if v.ndim == 0 else v.astype(np.float64) for k, v in file.items()}


def whitening_matrix(covariance, method, iterations=5):
    return reference.whitening_matrix(np.asarray(covariance, np.float64), method, iterations)


def covariance_of(x):
    return np.atleast_2d(np.cov(np.asarray(x, np.float64), rowvar=False, ddof=0))


def blocks(matrix, group_size):
    size = group_size or len(matrix)
    return [matrix[i : i + size, i : i + size] for i in range(0, len(matrix), size)]


shrunk = reference.shrink


def default_shrinkage(method):
    return "auto" if method == DEFAULT else 0


def covariances(rows, group_size=None, epsilon=1e-3, shrinkage=0, samples=None):
    """Each group's Σ, as its method sees it in a batch of ``samples``: by default of ``rows``."""
    return [
        shrunk(block, samples or len(rows), shrinkage) + epsilon * np.eye(len(block))
        for block in blocks(covariance_of(rows), group_size)
    ]


def whiten(
    x,
    method,
    *,
    axis=-1,
    group_size=None,
    epsilon=1e-3,
    iterations=5,
    shrinkage=0,
    gamma=None,
    beta=0,
):
    moved = np.moveaxis(np.asarray(x, np.float64), axis, -1)
    rows = moved.reshape(-1, moved.shape[-1])
    shrinkage = default_shrinkage(method) if shrinkage is None else shrinkage
    settings = {"group_size": group_size, "epsilon": epsilon, "iterations": iterations}
    y = reference.whiten(rows, method, shrinkage=shrinkage, **settings)
    if np.ndim(gamma) == 3:  # a coloring for each group, the last of which may be padded
        gamma = scipy.linalg.block_diag(*gamma)[: y.shape[1], : y.shape[1]]
    y = reference.recover(y.T, None if gamma is None else np.asarray(gamma)).T
    return np.moveaxis((y + beta).reshape(moved.shape), -1, axis)


def layer(x, method=DEFAULT, **settings):
    """`whiten` with the shrinkage that a layer has by default."""
    return whiten(x, method, **{"shrinkage": None, **settings})


def steered_average(batches, method, group_size=None, estimate="covariance", **settings):
    """After each batch, the mean, each group's matrix and its weight, for ``momentum="auto"``."""
    features = batches[0].shape[1]
    parts = np.split(np.arange(features), range(0, features, group_size or features)[1:])
    mean, matrices, history = np.zeros(features), [np.eye(len(part)) for part in parts], []
    whitens_fully = not method.startswith(("bn", "itn")) and settings.get("shrinkage") != "auto"
    steering = [reference.SteeredWeight(16 * len(parts[0]) if whitens_fully else 1) for _ in parts]
    for batch in (np.asarray(each, np.float64) for each in batches):
        weights = np.zeros(len(parts))
        for i, covariance in enumerate(covariances(batch, group_size, **settings)):
            own, whitening = batch.mean(0)[parts[i]], whitening_matrix(covariance, method)
            weights[i] = steering[i](own, covariance, whitening, len(batch))
            target = covariance if estimate == "covariance" else whitening
            mean[parts[i]] = reference.running_average(mean[parts[i]], own, weights[i])
            matrices[i] = reference.running_average(matrices[i], target, weights[i])
        history.append((mean.copy(), list(matrices), weights))
    return history


def drifting(rng, lengths, features, speed=0.3):
    """Batches of these lengths, whose mean moves one way."""
    rows = np.split(correlated(rng, (sum(lengths), features)), np.cumsum(lengths)[:-1])
    direction = speed * rng.normal(size=features)
    return [batch + step * direction for step, batch in enumerate(rows)]


def assert_state(mean, stack, expected, tolerance):
    """Compare a mean and a padded stack with an entry of `steered_average`."""
    assert_close(mean, expected[0], tolerance)
    for matrix, block in zip(np.asarray(stack), expected[1], strict=True):
        assert_close(matrix[: len(block), : len(block)], block, tolerance)


def loss_near(x, dy, method, *, axis=-1, **settings):
    """``Σ dy · whiten(·)``, with the signs it has at ``x``: PCA's can flip within a step."""
    here = whiten(x, method, axis=axis, **settings)
    samples = tuple(i for i in range(x.ndim) if i != axis % x.ndim)

    def loss(x):
        y = whiten(x, method, axis=axis, **settings)
        return np.sum(dy * y * np.sign(np.sum(y * here, axis=samples, keepdims=True)))

    return loss


def directional_derivative(function, x, direction, step=1e-4):
    """Central differences of the fourth order."""
    x = np.asarray(x, np.float64)
    near, far = (
        function(x + h * direction) - function(x - h * direction) for h in (step, 2 * step)
    )
    return (8 * near - far) / (12 * step)


def assert_gradient(gradient, function, x, tolerance, directions=3):
    """Check the gradient of a scalar function against finite differences in random directions."""
    gradient = np.asarray(gradient, np.float64)
    assert gradient.shape == np.shape(x)
    for direction in np.random.default_rng(1).normal(size=(directions, *gradient.shape)):
        expected = directional_derivative(function, x, direction)
        assert abs(np.sum(gradient * direction) - expected) <= tolerance * np.linalg.norm(gradient)


def assert_close(actual, expected, tolerance):
    """Compare relative to the largest expected magnitude. NaN is never close."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def with_spectrum(rng, rows, eigenvalues):
    """Centred samples whose covariance has exactly these eigenvalues, in a random basis."""
    noise = rng.normal(size=(rows, len(eigenvalues)))
    white = np.linalg.qr(noise - noise.mean(0))[0] * np.sqrt(rows)
    rotation = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))[0]
    return white * np.sqrt(eigenvalues) @ rotation


def correlated(rng, shape, axis=-1):
    """Well-conditioned, correlated data with unequal means."""
    moved = rng.normal(size=shape).swapaxes(axis, -1)
    features = moved.shape[-1]
    mixing = np.eye(features) + 0.4 * rng.normal(size=(features, features)) / np.sqrt(features)
    mixed = moved @ mixing * np.linspace(0.7, 2, features) + rng.normal(size=features)
    return np.ascontiguousarray(mixed.swapaxes(axis, -1))
