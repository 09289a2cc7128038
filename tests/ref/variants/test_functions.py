"""Values, the peers' faults, hard inputs and errors."""

import numpy as np
import pytest
import torch

import bwref
from bwref.losses import whitening_mse
from bwref.torch import SwitchableWhitening
from tests.support import family, hard_inputs, oracle
from tests.support.oracle import METHODS, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.* cannot", "ignore:An example")


def with_gradients(function, *arrays, dy=None):
    tensors = [torch.tensor(np.float32(x), requires_grad=True) for x in arrays]
    y = function(*tensors)
    dy = np.random.default_rng(2).normal(size=y.shape) if dy is None else dy
    y.backward(torch.tensor(dy, dtype=y.dtype))
    return y.detach().numpy(), *(x.grad.numpy() for x in tensors)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 30, 10), -1), ((2, 10, 5, 6), 1), ((2, 4, 10, 3, 3), 2)]
)
def test_values(xp, rng, method, shape, axis):
    x = oracle.correlated(rng, shape, axis)
    last = np.moveaxis(x, axis, -1)
    y = bwref.instance_whiten(xp.asarray(x), method, axis=axis, group_size=4)
    assert_close(np.moveaxis(np.asarray(y), axis, -1), family.instance(last, method, 4), 1e-9)
    y = bwref.group_whiten(xp.asarray(x), method, axis=axis, groups=5)
    assert_close(np.moveaxis(np.asarray(y), axis, -1), family.group(last, method, 5), 1e-9)


def test_bn_between_groups_is_group_normalization():
    x = torch.randn(3, 12, 5)
    assert_close(
        bwref.group_whiten(x, "bn", axis=1, groups=4), torch.nn.functional.group_norm(x, 4), 1e-5
    )


# With one example, each of these is the whitening of a batch of its positions.
AS_A_BATCH = {
    "instance": lambda x, method, **s: bwref.instance_whiten(x, method, group_size=None, **s),
    "group": lambda x, method, **s: bwref.group_whiten(x, method, groups=64, **s),
    "switchable": lambda x, method, **s: SwitchableWhitening(
        x.shape[-1], axis=-1, method=method, group_size=None, shrinkage=0, **s
    )(x),
}


def whitener(kind, method, **settings):
    return lambda x, dy=None: with_gradients(
        lambda x: AS_A_BATCH[kind](x[None], method, **settings)[0], x, dy=dy
    )


@pytest.mark.parametrize("check", hard_inputs.CHECKS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", family.KINDS)
def test_hard_input(kind, method, check):
    check(whitener(kind, method), method, True)


@pytest.mark.parametrize("iterations", [12, 20, 30])
@pytest.mark.parametrize("kind", family.KINDS)
def test_itn_converges_to_zca(kind, iterations):
    hard_inputs.assert_converges(whitener(kind, "itn", iterations=iterations), iterations)


@pytest.mark.parametrize("iterations", [5, 15, 20])
def test_one_example_cannot_spoil_another(rng, iterations):
    x = np.maximum(oracle.correlated(rng, (4, 49, 128)), 0)
    x[1], x[2, 0, 0] = 7.7, np.nan
    y, dx = with_gradients(lambda x: bwref.group_whiten(x, groups=64, iterations=iterations), x)
    assert not y[1].any()
    assert not np.isfinite(y[2]).all()
    assert np.isfinite(dx[[0, 1, 3]]).all()
    assert 0.3 < y[[0, 3]].var() < 1.01


@pytest.mark.parametrize("method", METHODS)
def test_no_examples_and_integers(method):
    for function in (bwref.instance_whiten, bwref.group_whiten):
        assert function(np.zeros((0, 40, 4)), method).shape == (0, 40, 4)
        assert_close(function([[[0], [2]]], method, epsilon=0), [[[-1], [1]]], 1e-6)


def test_too_few_positions_name_the_cure():
    with pytest.warns(UserWarning, match="An example of 9 positions.*smaller `group_size`"):
        bwref.instance_whiten(np.ones((50, 3, 3, 16)))
    with pytest.warns(UserWarning, match="one position"):
        bwref.instance_whiten(np.ones((50, 16)))
    with pytest.warns(UserWarning, match=r"32 groups of 2 values.*fewer `groups`"):
        bwref.group_whiten(np.ones((50, 64)))


@pytest.mark.parametrize("ddof", [0, 1])
def test_transfer_gives_the_styles_moments(xp, rng, ddof):
    content, style = oracle.correlated(rng, (6, 7, 5)) + 1e4, 3 * oracle.correlated(rng, (30, 5))
    y = np.asarray(bwref.transfer(xp.asarray(content), xp.asarray(style), ddof=ddof))
    assert_close(y.mean((0, 1)), style.mean(0), 1e-9)
    assert_close(np.cov(y.reshape(-1, 5).T, ddof=ddof), np.cov(style.T, ddof=ddof), 1e-9)
    assert_close(
        bwref.transfer(content, style, ddof=ddof, strength=0.6), 0.6 * y + 0.4 * content, 1e-9
    )


@pytest.mark.parametrize("style_rows", [1, 3, 50])
@pytest.mark.parametrize("rows", [0, 1, 3, 50])
def test_transfer_is_finite_for_small_regions(rng, rows, style_rows):
    content, style = (
        100 * rng.normal(size=(n, 8)) * (np.arange(8) > 0) for n in (rows, style_rows)
    )
    y, *gradients = with_gradients(bwref.transfer, content, style)
    assert all(
        np.abs(each).max(initial=0) < 1e4 for each in gradients
    )  # so that float16 holds them
    assert not gradients[0][:, 0].any()
    assert (np.abs(y) <= 10 * np.abs(style).max()).all()
    if rows and 1 in (rows, style_rows):
        assert_close(y, np.broadcast_to(style.mean(0), y.shape), 1e-5)


@pytest.mark.parametrize(
    ("rows", "size", "cuts"), [(40, None, []), (40, 64, []), (41, 12, [13, 27]), (48, 16, [16, 32])]
)
def test_whitening_mse_for_any_batch_size(xp, rng, rows, size, cuts):
    views = oracle.correlated(rng, (3, rows, 4)) + rng.normal(size=(rows, 4))
    orders = [rng.permutation(rows) for _ in range(2)]
    loss = whitening_mse(
        xp.asarray(views), slice_size=size, epsilon=0.1, permutation=np.array(orders)
    )
    expected = [family.whitening_mse(views, np.split(order, cuts), 0.1) for order in orders]
    assert_close(loss, np.mean(expected), 1e-9)


def test_half_precision(rng):
    views = (300 * rng.normal(size=(2, 64, 4))).astype("float16")  # Their squares overflow.
    assert_close(
        whitening_mse(list(views)), family.whitening_mse(np.float64(views), [slice(None)]), 1e-5
    )
    y = bwref.transfer(*views)
    assert y.dtype == "float16"
    assert_close(np.cov(np.float64(y).T), np.cov(np.float64(views[1]).T), 2e-3)


def test_the_mean_of_the_devices_losses_has_the_joined_batchs_gradient(rng):
    views = rng.normal(size=(2, 60, 4))
    _, gradient = with_gradients(lambda x: sum(map(whitening_mse, x.split(20, 1))) / 3, views, dy=1)
    runs = np.split(np.arange(60), 3)
    oracle.assert_gradient(gradient, lambda x: family.whitening_mse(x, runs), views, 1e-4)


X = np.ones((4, 20, 6))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bwref.instance_whiten(X, axis=0), "axis=0"),
        (lambda: bwref.instance_whiten(X, "qr"), "method='qr'"),
        (lambda: bwref.instance_whiten(X + 1j), "real numbers"),
        (lambda: bwref.group_whiten(X, groups=4), "a divisor of the 6 features, such as 2"),
        (lambda: bwref.group_whiten(X, groups=0), "groups=0"),
        (lambda: bwref.transfer(X, X[..., :5]), r"style.shape=\(4, 20, 5\)"),
        (lambda: bwref.transfer(X, X[:0]), "not empty"),
        (lambda: bwref.transfer(X, X, epsilon=(1, 2, 3)), "the content's and the style's"),
        (lambda: bwref.transfer(X, X, epsilon=-1), "epsilon=-1"),
        (lambda: bwref.transfer(X, X, strength=2), "strength=2"),
        (lambda: whitening_mse([X[0]]), "two or more"),
        (lambda: whitening_mse([X[0], X[0, 1:]]), r"\(20, 6\), \(19, 6\)"),
        (lambda: whitening_mse(X, slice_size=1), "slice_size=1"),
        (lambda: whitening_mse(X, epsilon=2), "epsilon=2"),
        (lambda: whitening_mse(X, permutation=[0] * 20), "each index of the 20 rows once"),
        (lambda: whitening_mse(X, permutation=np.zeros((0, 20), int)), "each index"),
        (lambda: whitening_mse(X, permutation=np.arange(20) + 0.5), "each index"),
        (lambda: SwitchableWhitening(4, statistics=["instance"]), "a list of 'batch'"),
    ],
)
def test_a_bad_argument_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_view_from_numpy_joins_tensors(rng):
    views = rng.normal(size=(2, 30, 4))
    loss = whitening_mse([views[0], torch.tensor(views[1], requires_grad=True)])
    assert_close(loss.detach(), family.whitening_mse(views, [slice(None)]), 1e-9)
