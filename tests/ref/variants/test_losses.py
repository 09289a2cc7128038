"""`whitening_mse` with too few rows, in any units, and compiled."""

import numpy as np
import pytest
import torch

from bwref.losses import whitening_mse
from tests.support import family, oracle
from tests.support.fitted_oracle import units
from tests.support.oracle import assert_close


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        (64, {}, "A batch of 64 rows"),
        (128, {}, "A batch of 128 rows"),
        (1, {}, "A batch of 1 rows"),
        (64, {"epsilon": 1e-5}, "A batch of 64 rows"),
        (64, {"slice_size": 256}, "A batch of 64 rows"),
        (512, {"slice_size": 128}, "slice_size=128"),
    ],
)
def test_too_few_rows_are_refused(rows, settings, cause):
    with pytest.raises(ValueError, match=f"{cause} cannot whiten 128 features"):
        whitening_mse(np.ones((2, rows, 128)), **settings)


def test_the_fewest_rows_that_whiten(rng):
    views = rng.normal(size=(2, 11, 4))
    expected = family.whitening_mse(views, np.split(np.arange(11), [5]))
    assert_close(whitening_mse(views, slice_size=5), expected, 1e-9)


def test_an_empty_batch():
    views = torch.zeros((2, 0, 16), requires_grad=True)
    (loss := whitening_mse(views)).backward()
    assert loss == 0


def test_the_loss_ignores_units(rng):
    views = oracle.correlated(rng, (2, 40, 6)) + rng.normal(size=(40, 6))
    loss = whitening_mse(np.float32(views * units(rng, 6)))
    assert_close(loss, family.whitening_mse(views, [slice(None)]), 1e-4)


def test_it_compiles_to_one_graph(rng):
    def loss(a, b, order):
        return whitening_mse([a, b], slice_size=12, epsilon=0.1, permutation=order)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    views, order = rng.normal(size=(2, 25, 4)), rng.permutation(25)
    leaf = torch.tensor(views, requires_grad=True)
    (value := compiled(leaf[0] + 0, leaf[1] + 0, torch.tensor(order))).backward()

    def definition(x):
        return family.whitening_mse(x, np.split(order, [12]), 0.1)

    assert_close(value.detach(), definition(views), 1e-9)
    oracle.assert_gradient(leaf.grad, definition, views, 1e-7)
