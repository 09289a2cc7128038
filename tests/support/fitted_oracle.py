"""Fitted whitening, written literally with SciPy and scikit-learn. Shares no code with bwref."""

import numpy as np
import scipy.linalg
from sklearn.covariance import ledoit_wolf_shrinkage, shrunk_covariance

from tests.support import oracle

SPECTRAL = ("zca", "pca", "zca-cor", "pca-cor")
EXACT = (*SPECTRAL, "cholesky")
METHODS = (*EXACT, "bn", "itn", "itn-cor")


def matrix(x, method, *, epsilon=0.0, ddof=0, shrinkage=None):
    """G, for a covariance that has full rank once it is regularized."""
    x = np.asarray(x, np.float64)
    scale = x.std(0, ddof=ddof) if method.endswith("-cor") else np.ones(x.shape[1])
    if shrinkage == "ledoit-wolf":
        shrinkage = ledoit_wolf_shrinkage(x / scale)
    covariance = shrunk_covariance(np.cov(x / scale, rowvar=False, ddof=ddof), shrinkage or 0)
    covariance += epsilon * np.eye(len(covariance))
    return oracle.whitening_matrix(covariance, method.removesuffix("-cor")) / scale


def whiten(x, new, method, **settings):
    x = np.asarray(x, np.float64)
    return (new - x.mean(0)) @ matrix(x, method, **settings).T


def uncentred_matrix(x, method, *, epsilon=0.0, ddof=0, shrinkage=None):
    """G for the second moment about zero."""
    x = np.asarray(x, np.float64)
    divisor = len(x) - ddof
    scale = np.sqrt((x**2).sum(0) / divisor) if method.endswith("-cor") else np.ones(x.shape[1])
    x = x / scale
    if shrinkage == "ledoit-wolf":
        shrinkage = ledoit_wolf_shrinkage(x, assume_centered=True)
    moment = shrunk_covariance(x.T @ x / divisor, shrinkage or 0) + epsilon * np.eye(x.shape[1])
    return oracle.whitening_matrix(moment, method.removesuffix("-cor")) / scale


def patches(images, size, stride=1):
    """Of images with their channels last, as (images, rows, columns, values)."""
    images = np.asarray(images, np.float64)
    (height, width), (down, across) = np.broadcast_to(size, 2), np.broadcast_to(stride, 2)
    tops = range(0, images.shape[1] - height + 1, down)
    lefts = range(0, images.shape[2] - width + 1, across)
    found = [[images[:, i : i + height, j : j + width] for j in lefts] for i in tops]
    return np.moveaxis(found, 2, 0).reshape(len(images), len(tops), len(lefts), -1)


def whiten_patches(images, new, size, stride=1, method="zca-cor", shrinkage=0.1, margins=0):
    """``margins`` is ((top, bottom), (left, right)), and is filled with each channel's mean."""
    fitted = patches(images, size, stride)
    rows = fitted.reshape(-1, fitted.shape[-1])
    mean = rows.reshape(-1, new.shape[-1]).mean(axis=0)
    new = np.pad(new - mean, [(0, 0), *np.broadcast_to(margins, (2, 2)), (0, 0)]) + mean
    return whiten(rows, patches(new, size, stride), method, shrinkage=shrinkage)


def pictures(rng, shape=(12, 6, 7, 3)):
    """Float32 images with their channels last, whose neighbours and channels are correlated."""
    noise = rng.normal(size=shape)
    return np.float32(noise + 0.5 * noise.cumsum(1) + 0.5 * noise.cumsum(3) + np.arange(shape[3]))


def projector(x, count):
    """Onto the first ``count`` principal components."""
    rows = scipy.linalg.svd(x - x.mean(0), full_matrices=False)[2][:count]
    return rows.T @ rows


def principal(x):
    """The principal deviations and axes, by Jacobi's method, which is exact at any scales."""
    centered = (x := np.asarray(x, np.float64)) - x.mean(0)
    values, _, axes, (scale, divisor, *_), _, failed = scipy.linalg.lapack.dgejsv(centered, joba=0)
    assert not failed
    return values * (scale / divisor / np.sqrt(len(x))), axes


def power(x, exponent):
    """The covariance of ``x`` to this power."""
    deviations, axes = principal(x)
    return axes * deviations ** (2 * exponent) @ axes.T


def units(rng, features):
    """A scale for each feature, from 1 to 1e8 times a common one, with both ends taken."""
    exponents = rng.permutation([0, 8, *rng.choice([0, 8, *rng.uniform(0, 8, 4)], features - 2)])
    return 10 ** (exponents - rng.uniform(0, 8))


def skewed(rng, rows, features):
    """Correlated, with third moments and a drifting mean, so that every term of a merge counts."""
    x = oracle.correlated(rng, (rows, features)) + rng.exponential(size=(rows, features))
    return x + np.linspace(0, 2, rows)[:, None] * rng.normal(size=features)
