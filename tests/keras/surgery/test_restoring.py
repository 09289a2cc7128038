"""`freeze(to="batch_norm")`: the original model loads the result, and predicts the same."""

import cProfile
import pstats
from functools import partial

import keras
import pytest
from keras import layers
from keras.layers import BatchNormalization, Dense

import bwkeras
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


class Backbone(keras.Model):
    """A Functional model with a constructor of its own, as KerasHub's are."""

    def __init__(self, **kwargs):
        inputs = keras.Input((4,))
        super().__init__(inputs, BatchNormalization(name="n")(Dense(4, name="d")(inputs)), **kwargs)


@pytest.mark.filterwarnings("ignore:Backbone has a constructor")
def test_a_file_that_the_original_could_not_load_is_refused(rng, tmp_path):
    old = scramble(stack((4,), Backbone()), rng)
    tuned(old, rng).save(tmp_path / "tuned.keras")
    model, x = keras.saving.load_model(tmp_path / "tuned.keras"), data_for(old, rng)
    with pytest.raises(ValueError, match=r"plain model of Backbone.*`check=False`"):
        restore(model)
    for layer in restore(model, check=False).layers[0].layers[1:]:
        old.layers[0].get_layer(layer.name).set_weights(layer.get_weights())
    assert_close(predict(old, x), predict(model, x), 1e-4)

    alone = scramble(Backbone(), rng)
    assert_ships(tuned(alone, rng), alone, rng, tmp_path)


class Task(Backbone):
    """As KerasHub's, it preprocesses in `predict` and not in `call`."""

    def predict(self, x, **kwargs):
        return super().predict(x if self.preprocessor is None else self.preprocessor(x), **kwargs)


@pytest.mark.filterwarnings("ignore:Task has a constructor")
def test_a_preprocessor_outside_the_graph_is_refused_by_every_tool(rng):
    model, x = Task(), rng.normal(size=(64, 4))
    model.preprocessor = layers.Rescaling(1 / 255)
    model.compile("sgd", "mse")
    for tool in (
        convert,
        freeze,
        partial(bwkeras.recalibrate, data=x),
        partial(bwkeras.diagnose, data=x, batch_size=8),
        partial(bwkeras.compare, data=(x, x), validation_data=(x, x), epochs=1),
    ):
        with pytest.raises(ValueError, match="applies its `preprocessor`"):
            tool(model)
    model.preprocessor = None
    assert_close(predict(convert(model, data=x, verbose=False), x), predict(model, x), 1e-4)


@pytest.mark.slow
def test_the_work_grows_with_the_number_of_norms_and_no_faster(rng):
    def calls(norms):
        h = inputs = keras.Input((4,))
        for _ in range(norms):
            h = BatchNormalization()(Dense(4)(h))
        model, x = keras.Model(inputs, h), rng.normal(size=(8, 4))
        with cProfile.Profile() as profile:
            restore(convert(model, data=x, verbose=False))
        return pstats.Stats(profile).total_calls

    calls(1)  # for the imports
    assert calls(50) < 11 * calls(5)


def test_what_training_would_make_unfoldable_is_refused_before_it(rng):
    old = stack((4,), Dense(4, "relu"), BatchNormalization())
    with pytest.raises(ValueError, match="cannot become a BatchNormalization"):
        restore(convert(old, data=data_for(old, rng), verbose=False))


def test_a_converted_model_loads_without_the_old_norms_own_constraint(rng, tmp_path):
    class Positive(keras.constraints.Constraint):
        def __call__(self, weight):
            return keras.ops.relu(weight)

    old = stack((4,), Dense(4), BatchNormalization(gamma_constraint=(positive := Positive())))
    (model := tuned(old, rng)).save(tmp_path / "tuned.keras")
    assert kinds(keras.saving.load_model(tmp_path / "tuned.keras")) == kinds(model)
    assert restore(model).layers[1].gamma_constraint is positive
