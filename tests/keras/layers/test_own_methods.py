"""Registered methods in the Keras layer."""

import keras
import pytest

from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import MODES, in_every_mode, native, run, to_numpy
from tests.support.oracle import assert_close
from tests.support.own_methods import SAME_AS, registered  # noqa: F401


@in_every_mode("name", zip(SAME_AS), [["own-cd"]])
def test_outputs_and_gradients(rng, name, mode):
    x, dy = oracle.correlated(rng, (40, 8)), rng.normal(size=(40, 8))
    y, dx, _ = run(BatchWhitening(method=name, group_size=4), x, dy, mode, shape=(None, 8))
    assert_close(y, oracle.whiten(x, SAME_AS[name], group_size=4), 1e-5)
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, SAME_AS[name], group_size=4), x, 1e-5)


@pytest.mark.slow
def test_python_numbers_take_the_covariances_dtype_in_a_trace(rng):
    x = oracle.correlated(rng, (40, 4))
    y = run(BatchWhitening(method="own-bn"), x, mode=MODES[-1]).y
    assert_close(y, oracle.whiten(x, "bn"), 1e-5)


@pytest.mark.slow
def test_a_compiled_eigh_has_a_gradient_at_tied_eigenvalues(rng):
    x, dy = oracle.with_spectrum(rng, 20, [1, 1, 2, 2]), rng.normal(size=(20, 4))
    dx = run(BatchWhitening(method="own-zca"), x, dy, "xla" if "xla" in MODES else MODES[0]).dx
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, "zca"), x, 1e-3)


@in_every_mode("name", [["own-cd"], ["own-cd-by-hand"], ["own-zca"]], [["own-cd"]], deal=True)
def test_second_derivatives(rng, name, mode):
    """The built-in methods' own are checked against finite differences."""
    x, dy = (
        each.astype("float32")
        for each in (oracle.correlated(rng, (20, 4)), rng.normal(size=(20, 4)))
    )
    found = []
    for method in (name, SAME_AS[name]):
        layer = BatchWhitening(method=method)
        layer.build(x.shape)
        found.append(to_numpy(native.penalty_gradients(layer, mode, x, dy)[0]))
    assert_close(*found, 1e-4)


@pytest.mark.slow
def test_a_saved_model_needs_its_method(tmp_path):
    def model(method):
        return keras.Sequential([keras.Input((4,)), BatchWhitening(method=method)])

    saved, path = model("own-cd"), tmp_path / "model.keras"
    saved.save(path)
    assert keras.saving.load_model(path).layers[0].method == "own-cd"
    with pytest.raises(ValueError, match="Build the layer with `method='own-cd'`"):
        model("cholesky").load_weights(path)
    config = saved.layers[0].get_config() | {"method": "long-lost"}
    with pytest.raises((TypeError, ValueError), match=r"must first be registered.*'long-lost'"):
        BatchWhitening.from_config(config)
