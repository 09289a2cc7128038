"""Pooled statistics, the conversion that keeps the predictions, and the map at inference."""

import numpy as np
import pytest

from bwref._tools import affine, converting, pooling
from bwref._tools.affine import Affine
from tests.ref.tools.chain import Chain, Norm
from tests.support import oracle
from tests.support.oracle import ALL_METHODS, ESTIMATES, assert_close

every_method = pytest.mark.parametrize(
    ("method", "estimate"), [(m, e) for m in ALL_METHODS for e in ESTIMATES]
)


@pytest.fixture
def x(rng):
    """Sorted, so that no batch looks like the whole."""
    x = rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6)) + 3
    return x[np.argsort(x[:, 0])]


def recalibrated(x, **layers):
    chain = Chain(**layers)
    pooling.recalibrate(chain, chain.norms, np.split(x, [0, 1, 70]), {})
    return chain


@every_method
def test_the_map_of_a_recalibrated_norm_whitens_the_whole_set(method, estimate, x, rng):
    gamma, beta = rng.normal(size=(2, 6))
    norm = Norm(6, method, weight=gamma, bias=beta, estimate=estimate, group_size=4)
    expected = oracle.whiten(x, method, group_size=4, epsilon=1e-3, gamma=gamma, beta=beta)
    assert_close(recalibrated(x, norm=norm).run(x), expected, 1e-9)
    mapping = Affine.of(norm)
    assert_close(mapping.fold(x) + mapping.at(0), expected, 1e-9)


def test_later_norms_fit_what_they_see_at_inference(rng):
    """Batches of 16 are far too small to whiten 8 features by, and yet do no harm."""
    x, kernel = rng.normal(size=(2000, 8)) @ rng.normal(size=(8, 8)) + 3, rng.normal(size=(8, 8))
    first, last = (Norm(8, "zca", epsilon=1e-6) for _ in range(2))
    chain = Chain(first=first, dense=lambda h: np.tanh(h @ kernel), last=last)
    pooling.recalibrate(chain, chain.norms, np.split(x, 125), {})
    np.testing.assert_allclose(oracle.covariance_of(chain.run(x)), np.eye(8), atol=0.1)


def test_spared_norms_keep_their_statistics_and_are_named(x):
    chain = Chain(first=Norm(6), last=Norm(6))
    with pytest.warns(UserWarning, match="keep their statistics, as they are tired: 'first'"):
        pooling.recalibrate(chain, chain.norms, [x], {"they are tired": ["first"]})
    assert_close([mean for mean, _ in chain.state()], [np.zeros(6), x.mean(0) / 1.001**0.5], 1e-12)
    with pytest.raises(ValueError, match=r"No norm layer can be recalibrated.* tired"):
        pooling.recalibrate(chain, chain.norms, [x], {"they are tired": ["first", "last"]})


def test_an_interrupt_while_the_results_are_stored_changes_nothing(x, monkeypatch):
    chain, store, stored = Chain(first=Norm(6), last=Norm(6)), Norm.store, []
    before = chain.state()

    def fail_last(norm, *arguments):
        stored.append(store(norm, *arguments))
        if len(stored) == 4:  # two for the only batch, two for good
            raise KeyboardInterrupt

    monkeypatch.setattr(Norm, "store", fail_last)
    with pytest.raises(KeyboardInterrupt):
        pooling.recalibrate(chain, chain.norms, [x], {})
    np.testing.assert_equal(chain.state(), before)


@pytest.fixture
def old(rng):
    norm = Norm(6, weight=rng.normal(size=6), bias=rng.normal(size=6))
    norm.variables.mean[:], norm.variables.second_moments[:] = rng.uniform(0.5, 2, (2, 6))
    return norm


@every_method
def test_a_coloring_keeps_the_predictions_on_the_datas_statistics(method, estimate, old, x, rng):
    new = Norm(6, method, weight=np.eye(6), bias=np.zeros(6), estimate=estimate, group_size=4)
    chain = Chain(norm=old)
    converting.learn_statistics(chain, chain.norms, np.split(x, 4), 32, {"norm": new})
    unseen = rng.normal(size=(9, 6))
    assert_close(new(unseen), old(unseen), 1e-9)
    # So training on all of the data starts from the same output.
    coloring, shift = new.recovery()
    whitened = oracle.whiten(x, method, group_size=4, epsilon=1e-3)
    assert_close(whitened @ coloring.T + shift, old(x), 1e-9)
    assert Affine.of(new).block == new.groups.size


def test_without_data_zca_starts_as_the_old_standardization(old, x):
    weight, bias = old.recovery()
    new = Norm(6, "zca", weight=weight, bias=bias, group_size=4)
    converting.start_uncorrelated(old, new)
    assert_close(new(x), old(x), 1e-9)


@pytest.mark.parametrize("shape", [(6,), (6, 6)], ids=["scale", "coloring"])
@pytest.mark.parametrize("at_once", [7, 2**22])
def test_the_gain_is_the_worst_case(shape, at_once, x, rng, monkeypatch):
    monkeypatch.setattr(affine, "_ENTRIES_AT_ONCE", at_once)
    norm = Norm(6, "cholesky", weight=rng.normal(size=shape), group_size=4)
    recalibrated(x, norm=norm)
    errors = rng.uniform(0, 2, 6)
    corners = errors * (2.0 * np.array(list(np.ndindex(*[2] * 6))) - 1)
    worst = np.abs(norm(corners) - norm(np.zeros((1, 6)))).max()
    assert Affine.of(norm).gain(errors) == pytest.approx(worst, rel=1e-9)


def test_it_folds_into_any_axis_of_a_kernel_and_only_into_whole_groups(x, rng):
    norm = Norm(6, "zca", group_size=3)
    recalibrated(x, norm=norm)
    mapping, kernel, bias = Affine.of(norm), rng.normal(size=(2, 6, 5)), rng.normal(size=6)
    inputs = rng.normal(size=(4, 2, 5))
    folded = np.einsum("nab,aob->no", inputs, mapping.fold(kernel, 1)) + mapping.at(bias)
    assert_close(folded, norm(np.einsum("nab,aob->no", inputs, kernel) + bias), 1e-9)
    assert [groups for groups in (1, 2, 3, 6) if mapping.folds_into(groups)] == [1, 2]
