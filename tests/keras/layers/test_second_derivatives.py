"""A gradient penalty's gradients equal finite differences of the definition."""

import numpy as np

from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import MODES, float64, in_every_mode, native, randomize, to_numpy
from tests.support.oracle import DEFAULT, METHODS


def assert_penalty_gradients(rng, x, mode, recovery="scale_shift", **arguments):
    dy = rng.normal(size=x.shape)
    with float64():
        layer = BatchWhitening(recovery=recovery, dtype="float64", **arguments)
        weights = randomize(layer, x.shape, rng)
        gradients = [to_numpy(g) for g in native.penalty_gradients(layer, mode, x, dy)]

    def loss(x, gamma, beta):
        return np.sum(dy * np.sin(oracle.layer(x, gamma=gamma, beta=beta, **arguments)))

    # With u = ∇ₓ loss, the penalty ‖u‖² changes at twice the rate of loss's derivative along u.
    point = {"x": x, **weights}
    slope = lambda at, along: oracle.directional_derivative(  # noqa: E731
        lambda x: loss(**{**at, "x": x}), at["x"], along
    )
    u = np.reshape([slope(point, e.reshape(x.shape)) for e in np.eye(x.size)], x.shape)
    length = np.linalg.norm(u)
    for (name, value), gradient in zip(point.items(), gradients, strict=True):
        penalty = lambda v, n=name: 2 * length * slope({**point, n: v}, u / length)  # noqa: E731
        oracle.assert_gradient(gradient, penalty, value, 1e-5)


@in_every_mode("method", zip(METHODS), [["pca"], [DEFAULT], ["cholesky"]], deal=True)
def test_every_method(rng, method, mode):
    assert_penalty_gradients(
        rng, oracle.correlated(rng, (12, 5)), mode, method=method, group_size=3, iterations=3
    )


def test_coloring_with_channels_first(rng):
    x = oracle.correlated(rng, (3, 4, 5), axis=1)
    assert_penalty_gradients(rng, x, MODES[0], "coloring", method="zca", axis=1, group_size=2)


@in_every_mode("eigenvalues", [[(1, 1, 1, 1)], [(3, 3, 0.5, 0.5)]], deal=True)
def test_zca_at_tied_eigenvalues(rng, eigenvalues, mode):
    assert_penalty_gradients(rng, oracle.with_spectrum(rng, 12, eigenvalues), mode, method="zca")
