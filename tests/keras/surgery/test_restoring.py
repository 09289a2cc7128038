"""`freeze(to="batch_norm")`: the original model loads the result, and predicts the same."""

from functools import partial

import keras
import pytest
from keras import layers
from keras.layers import BatchNormalization, Dense

from bwkeras import convert, freeze
from bwkeras.layers import BatchWhitening, Uout
from tests.keras.surgery.backends import also_on, cases
from tests.support import networks
from tests.support.networks import data_for, kinds, predict, scramble, stack
from tests.support.oracle import assert_close

restore = partial(freeze, to="batch_norm")


def tuned(old, rng, **arguments):
    """A converted copy whose whitening is far from what the batch norms did."""
    x = data_for(old, rng)
    new = convert(old, lambda _: True, data=x, group_size=4, verbose=False, **arguments)
    return scramble(new, rng)


def assert_ships(model, old, rng, folder):
    new, x = restore(model), data_for(old, rng)
    assert kinds(new) == kinds(old)
    new.save_weights(folder / "new.weights.h5")
    old.load_weights(folder / "new.weights.h5")
    assert_close(predict(old, x), predict(model, x), 1e-4)


def without_biases(norm):
    block = keras.Sequential([Dense(6, use_bias=False), layers.Dropout(0.5), norm(), Uout(0.1)])
    return stack((5, 3), layers.SeparableConv1D(7, 2, use_bias=False), norm(), block)


@pytest.mark.parametrize(
    "shape",
    cases([without_biases, networks.sequential, networks.siamese], tensorflow=[0]),
)
@also_on("tensorflow")
def test_the_original_loads_the_weights(shape, rng, tmp_path):
    old = scramble(shape(partial(BatchNormalization, epsilon=0.1)), rng)
    tuned(old, rng, epsilon=1e-4).save(tmp_path / "tuned.keras")
    assert_ships(keras.saving.load_model(tmp_path / "tuned.keras"), old, rng, tmp_path)


@pytest.mark.parametrize("settings", [{"center": False}, {"scale": False, "momentum": 0.999}])
def test_a_norm_gets_its_settings_back(settings, rng, tmp_path):
    norm = BatchNormalization(beta_regularizer="l2", **settings)
    model = tuned(old := stack((5,), Dense(6, use_bias=False), norm), rng)
    assert restore(model).layers[1].get_config() == norm.get_config()
    assert_ships(model, old, rng, tmp_path)


def test_a_layer_built_by_hand_gives_a_batch_norm_with_its_arguments(rng, tmp_path):
    model = scramble(networks.sequential(networks.whitening(epsilon=0.2, center=False)), rng)
    old = networks.sequential(partial(BatchNormalization, epsilon=0.2, center=False))
    assert_ships(model, old, rng, tmp_path)


def wired(wiring):
    x, norm = keras.Input((4,)), BatchWhitening(name="n")
    return keras.Model(x, wiring(x, Dense(4, name="dense"), norm))


def after(layer):
    return stack((5, 4), layer, BatchWhitening(name="n"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: after(Dense(4, "relu", name="d")), r"cannot go into 'd' \(Dense\)"),
        (lambda: after(layers.DepthwiseConv1D(2, name="d")), "cannot go into 'd'"),
        (lambda: wired(lambda x, dense, norm: norm(y := dense(x)) + y), "goes to it alone"),
        (lambda: wired(lambda x, dense, norm: dense(norm(dense(x)))), "'dense' is also used"),
        (
            lambda: wired(lambda x, dense, norm: keras.Sequential([dense])(norm(dense(x)))),
            "'dense' is also used",
        ),
    ],
)
def test_what_cannot_be_restored_is_named(make, words):
    with pytest.raises(ValueError, match=f"'n' cannot become a BatchNormalization.*{words}"):
        restore(make())
