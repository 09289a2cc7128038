"""`register_method`: what it refuses, and its methods in the functions on NumPy."""

import numpy as np
import pytest

import bwref
from bwkeras._experiments.training.norms import NormSpec
from tests.support import oracle
from tests.support.oracle import assert_close
from tests.support.own_methods import SAME_AS, cholesky, cholesky_backward, registered, zca  # noqa: F401


@pytest.mark.parametrize("name", SAME_AS)
def test_the_functions_and_the_estimator(rng, xp, name):
    x = oracle.correlated(rng, (40, 7))
    given, expected = xp.asarray(x), oracle.whiten(x, SAME_AS[name], group_size=3)
    assert_close(bwref.whiten(given, name, group_size=3), expected, 1e-10)
    estimator = bwref.RunningEstimator(name, group_size=3, momentum=0)
    state = estimator.update(estimator.init(given), given)
    assert_close(estimator.whiten(state, given), expected, 1e-10)


@pytest.mark.parametrize("name", ["own-cd", "own-zca-cor"])
def test_snd_and_a_fitted_transform(rng, name):
    x, same = oracle.correlated(rng, (200, 5)), SAME_AS[name]
    assert_close(bwref.fit_whitening(x, name).apply(x), oracle.whiten(x, same, epsilon=0), 1e-9)
    by_oracle = lambda batch: oracle.whiten(batch, same)  # noqa: E731
    sizes = {"batch_size": 30, "num_batches": 3, "num_samples": 2, "rng": 0}
    assert_close(bwref.snd(x, name, **sizes), bwref.snd(x, by_oracle, **sizes), 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-5)])
def test_numpy_differentiates_only_by_a_given_backward(rng, dtype, tolerance):
    x, dy = oracle.correlated(rng, (40, 7)).astype(dtype), rng.normal(size=(40, 7)).astype(dtype)
    _, pullback = bwref.whiten_vjp(x, "own-cd-by-hand", group_size=4)
    loss = oracle.loss_near(x, dy, "cholesky", group_size=4)
    oracle.assert_gradient(pullback(dy), loss, x, tolerance)
    for name in ("own-cd", "own-cd-cor"):
        with pytest.raises(ValueError, match="registered without `backward`"):
            bwref.whiten_vjp(x, name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((name, cholesky), "taken by a built-in") for name in ("ZCA", "cd", "itn_cor")),
        *(((name, cholesky), "`name` must be") for name in (None, "", "a.b", "a-16", "a-cor")),
        (("own-cd", zca), "taken by a method that gives other matrices"),
        (("wrong", "zca"), "`whitening` must be a function"),
        (("wrong", cholesky, 1), "`backward` must be a function"),
        (("wrong", lambda xp, c: None), "`whitening` must return an array.*NoneType"),
        (("wrong", lambda xp, c: xp.linalg.diagonal(c)), r"Received: \(2, 3, 4\)"),
        (("wrong", lambda xp, c: c > 0), "Received: .* bool"),
        (("wrong", lambda xp, c: c * np.nan), "NaN or infinity"),
        (("wrong", lambda xp, c: c.mT), r"cannot use `\.mT`"),
        (("wrong", lambda xp, c: xp.linalg.inv(c).clip(0)), r"cannot use `\.clip`"),
        (("wrong", lambda xp, c: np.linalg.inv(c)), "cannot use NumPy's functions"),
        (("wrong", lambda xp, c: (c > 0) * c), "cannot use arithmetic on a comparison"),
        (("wrong", lambda xp, c: c[..., ::-1]), "cannot use a slice with a negative step"),
        (("wrong", lambda xp, c: np.eye(4) * c), "cannot use a NumPy array"),
        (("wrong", lambda xp, c: c[..., [0, 1, 2, 3]]), "cannot use an array or a list"),
        (("wrong", lambda xp, c: c if xp.max(c) > 0 else -c), "cannot use a condition"),
        (("wrong", lambda xp, c: c / xp.sum(c)), "alone than in a stack"),
        (("wrong", cholesky, lambda xp, c, g, d: d[0]), "`backward` must return an array"),
        (("wrong", cholesky, lambda *given: 1.01 * cholesky_backward(*given)), "not the gradient"),
        (("wrong", cholesky, lambda xp, c, g, d: d * np.nan), "not the gradient"),
        (("wrong", zca, cholesky_backward), "not the gradient"),
    ],
)
def test_a_refused_method_changes_nothing(rng, arguments, message):
    with pytest.raises(ValueError, match=message):
        bwref.register_method(*arguments)
    x = oracle.correlated(rng, (20, 3))
    assert_close(bwref.whiten(x, "own-cd"), oracle.whiten(x, "cholesky"), 1e-10)
    with pytest.raises(ValueError, match=r"must first be registered.*'wrong'"):
        bwref.whiten(x, "wrong")


def test_a_function_that_writes_to_its_argument_spoils_no_statistics(rng):
    def halving(xp, covariance):
        covariance /= 2
        return cholesky(xp, covariance)

    bwref.register_method("halving", halving)
    x, estimator = oracle.correlated(rng, (20, 3)), bwref.RunningEstimator("halving", momentum=0)
    state = estimator.update(estimator.init(x), x)
    assert_close(state.matrix[0], oracle.covariance_of(x) + 1e-3 * np.eye(3), 1e-10)


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("floor", [1e-10, 1e-7, 1e3])
def test_another_threshold_is_another_method(floor, relative):
    def floored(least):
        def whitening(xp, covariance):
            values, vectors = xp.linalg.eigh(covariance)
            unit = 1e-4 * xp.max(values, axis=-1, keepdims=True) if relative else 1
            gains = 1 / xp.sqrt(xp.maximum(values, least * unit))
            return vectors * gains[..., None, :] @ xp.matrix_transpose(vectors)

        return whitening

    name = f"floor-{abs(round(np.log10(floor)))}-{relative}"
    for _ in range(2):
        bwref.register_method(name, floored(floor))
    with pytest.raises(ValueError, match="gives other matrices"):
        bwref.register_method(name, floored(1e3 * floor))


def test_a_method_that_fails_near_singularity_can_be_registered_again(rng):
    def of_the_inverse(xp, covariance):
        return xp.matrix_transpose(xp.linalg.cholesky(xp.linalg.inv(covariance)))

    for _ in range(2):
        bwref.register_method("of-the-inverse", of_the_inverse)
    y = bwref.whiten(oracle.correlated(rng, (20, 3)), "of-the-inverse", epsilon=0)
    assert_close(oracle.covariance_of(y), np.eye(3), 1e-9)


def test_a_rerun_cell_may_register_the_same_matrices_and_add_a_backward(rng):
    x, dy = oracle.correlated(rng, (20, 3)), rng.normal(size=(20, 3))
    bwref.register_method("Rerun_cell", lambda xp, covariance: cholesky(xp, covariance))
    bwref.whiten(x, "rerun_cell")
    bwref.register_method("rerun-cell", cholesky, cholesky_backward)
    dx = bwref.whiten_vjp(x, "rerun_cell")[1](dy)
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, "cholesky"), x, 1e-8)


@pytest.mark.parametrize(("suffix", "size"), [("", None), ("-16", 16)])
@pytest.mark.parametrize("name", ["own-cd-by-hand", "own-zca-cor"])
def test_the_command_line_reads_the_name(name, suffix, size):
    assert NormSpec.parse(name + suffix) == NormSpec("", name, size)
