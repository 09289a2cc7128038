"""What the suites of framework features share: one batch, and the right results for it.

A feature takes a built layer, and returns any of these for the loss ``Σ DY · y``:

- ``y``, the output for X; at inference the layer holds the statistics of X;
- ``dx``, the loss's gradient in training, or ``inference_dx``;
- ``slope`` and ``curvature``, its first and second derivative along V.
"""

import numpy as np
import pytest

from tests.support import oracle
from tests.support.oracle import DEFAULT, TRACED_METHODS, assert_close

_rng = np.random.default_rng(0)
X = (oracle.with_spectrum(_rng, 32, [4, 2, 1, 0.5]) + 2).astype("float32")
DY, V = _rng.normal(size=(2, *X.shape)).astype("float32")
NORMS = ("control", *TRACED_METHODS)


def each_traced(features, by_method):
    """Parametrize by feature and norm, where each pair costs a trace.

    The features named in ``by_method`` handle the operations that differ between methods, and get
    them all. The others only carry the layer about, and get the default.
    """
    assert set(by_method) <= {feature.__name__ for feature in features}
    pairs = [
        pytest.param(feature, norm, id=f"{feature.__name__}-{norm}")
        for feature in features
        for norm in (TRACED_METHODS if feature.__name__ in by_method else [DEFAULT])
    ]
    return pytest.mark.parametrize(("feature", "norm"), pairs)


def _as_the_method_sees_it(method):
    return oracle.covariances(X, shrinkage=oracle.default_shrinkage(method))[0]


def statistics(norm, estimate="covariance"):
    """X's mean, and its variances for the control or else the stack that a layer keeps."""
    covariance = oracle.covariance_of(X)
    if norm == "control":
        return X.mean(0), np.diag(covariance).astype("float32")
    matrix = _as_the_method_sees_it(norm)
    if estimate == "whitening":
        matrix = oracle.whitening_matrix(matrix, norm, 2)
    matrix = np.diag(matrix)[:, None, None] if norm == "bn" else matrix[None]
    return X.mean(0), matrix.astype("float32")


def check(norm, results, to_numpy=np.asarray):
    method = "bn" if norm == "control" else norm
    loss = oracle.loss_near(X, DY, method, iterations=2, shrinkage=None)

    def slope(x):
        return oracle.directional_derivative(loss, x, V, step=1e-3)

    matrix = oracle.whitening_matrix(_as_the_method_sees_it(method), method, 2)
    expected = {
        "y": lambda: oracle.layer(X, method, iterations=2),
        "inference_dx": lambda: DY @ matrix,
        "slope": lambda: slope(X),
        "curvature": lambda: oracle.directional_derivative(slope, X, V, step=1e-3),
    }
    assert results
    for name, value in results.items():
        value = to_numpy(value)
        if name == "dx":
            oracle.assert_gradient(value, loss, X, 1e-4)
        else:
            assert_close(value, expected[name](), 1e-4 if value.ndim else 2e-3)
