"""The family's definitions, written literally in float64 for channels last. No code is bwref's."""

import itertools

import numpy as np
import scipy.linalg
import scipy.special

from tests.support import oracle

PEERS = dict(np.load(oracle.DATA / "family.npz"))
KINDS = ("instance", "group", "switchable")


def instance(x, method="itn-cor", group_size=16, mask=None, **others):
    """Masked positions give zeros."""
    y, mask = np.zeros(x.shape), np.ones(x.shape[:-1], bool) if mask is None else mask
    for i, kept in enumerate(mask):
        if kept.any():
            settings = {"group_size": group_size, "epsilon": 1e-5, **others}
            y[i][kept] = oracle.whiten(x[i][kept], method, **settings)
    return y


def group(x, method="itn", groups=32, mask=None, **others):
    columns = np.reshape(x, (*x.shape[:-1], groups, -1)).swapaxes(-1, -2)
    mask = None if mask is None else np.broadcast_to(mask[..., None], columns.shape[:-1])
    return instance(columns, method, None, mask, **others).swapaxes(-1, -2).reshape(x.shape)


def switchable(
    x,
    logits=((0, 0), (0, 0)),
    method="itn-cor",
    group_size=16,
    mask=None,
    running=None,
    shrinkage=None,
):
    """Two logits mix the batch and the instance, and a third the layer."""
    x, features = np.asarray(x, np.float64), x.shape[-1]
    y, mask = np.zeros(x.shape), np.ones(x.shape[:-1], bool) if mask is None else mask
    shrinkage = oracle.default_shrinkage(method) if shrinkage is None else shrinkage
    of_batch = scipy.linalg.block_diag(*oracle.covariances(x[mask], group_size, 0, shrinkage))
    batch = running or (x[mask].mean(0), of_batch)
    for i, kept in enumerate(mask):
        if not len(rows := x[i][kept]):
            continue
        layer = (rows.mean(), rows.var(ddof=1) * np.eye(features))
        parts = zip(batch, (rows.mean(0), oracle.covariance_of(rows)), layer, strict=True)
        mean, covariance = (
            sum(w * part for w, part in zip(scipy.special.softmax(each), three, strict=False))
            for each, three in zip(np.float64(logits), parts, strict=True)
        )
        blocks = oracle.blocks(covariance + 1e-5 * np.eye(features), group_size)
        whitening = scipy.linalg.block_diag(*(oracle.whitening_matrix(b, method) for b in blocks))
        y[i][kept] = (rows - mean) @ whitening.T
    return y


def whitening_mse(views, runs, epsilon=0.0):
    """``runs`` lists the rows that are whitened together."""

    def unit(rows):
        covariance = (1 - epsilon) * np.cov(rows.T) + epsilon * np.eye(rows.shape[1])
        z = (rows - rows.mean(0)) @ oracle.whitening_matrix(covariance, "cholesky").T
        return z / np.linalg.norm(z, axis=1, keepdims=True)

    units = [np.concatenate([unit(view[run]) for run in runs]) for view in views]
    return np.mean([2 - 2 * np.sum(a * b, axis=1) for a, b in itertools.combinations(units, 2)])
