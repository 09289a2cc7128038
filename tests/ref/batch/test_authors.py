"""Against the numbers of the paper's own layers."""

import numpy as np
import pytest

import bwref
from tests.support.oracle import ESTIMATES, assert_close, authors

REFERENCE = authors()
SETTINGS = {name: REFERENCE[name] for name in ("group_size", "epsilon", "iterations")}


@pytest.mark.parametrize("method", ["zca", "cholesky", "itn"])
def test_output_and_gradient(xp, method):
    y, pullback = bwref.whiten_vjp(xp.asarray(REFERENCE["batches"][0]), method, **SETTINGS)
    assert_close(y, REFERENCE[f"{method}_y"], 1e-9)
    assert_close(pullback(xp.asarray(REFERENCE["dy"])), REFERENCE[f"{method}_dx"], 1e-9)


def test_pca_output_up_to_sign(xp):
    y = np.asarray(bwref.whiten(xp.asarray(REFERENCE["batches"][0]), "pca", **SETTINGS))
    assert_close(y * np.sign(np.sum(y * REFERENCE["pca_y"], axis=0)), REFERENCE["pca_y"], 1e-9)


@pytest.mark.parametrize("estimate", ESTIMATES)
@pytest.mark.parametrize("method", ["zca", "cholesky", "itn"])
def test_inference(xp, method, estimate):
    estimator = bwref.RunningEstimator(
        method, estimate=estimate, momentum=REFERENCE["momentum"], **SETTINGS
    )
    held_out = xp.asarray(REFERENCE["held_out"])
    state = estimator.init(held_out)
    for batch in REFERENCE["batches"]:
        state = estimator.update(state, xp.asarray(batch))
    expected = REFERENCE[f"{method}_{estimate}_inference"]
    assert_close(estimator.whiten(state, held_out), expected, 1e-9)
