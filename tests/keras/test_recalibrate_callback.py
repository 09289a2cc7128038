"""`callbacks.Recalibrate`, against the statistics of the data under the weights of the moment."""

import itertools

import keras
import numpy as np
import pytest

from bwkeras.callbacks import Recalibrate
from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import to_numpy
from tests.support.oracle import assert_close

X = oracle.correlated(np.random.default_rng(0), (104, 5)).astype("float32")
Y = np.tanh(X[:, :1])
FIT = {"batch_size": 32, "shuffle": False, "verbose": 0}  # The last batch has 8 examples.


def network(rate=0.05):
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(4, use_bias=False), BatchWhitening(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((5,)), *stack])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def exact_loss(weights):
    """The loss with the statistics of all X, shrunk as for batches of 32."""
    kernel, gamma, beta, *_, last_kernel, bias = weights
    [covariance] = oracle.covariances(rows := X @ kernel, shrinkage="auto", samples=32)
    y = (rows - rows.mean(0)) @ oracle.whitening_matrix(covariance, "itn-cor").T * gamma + beta
    return np.mean((y @ last_kernel + bias - Y) ** 2)


def loss_of(model):
    return np.mean((to_numpy(model(X)) - Y) ** 2)


def test_each_validation_and_checkpoint_is_exact_and_training_is_as_without(tmp_path):
    model, plain, path = network(), network(), str(tmp_path / "{epoch}.weights.h5")
    callbacks = [keras.callbacks.ModelCheckpoint(path, save_weights_only=True), Recalibrate(X)]
    logs = model.fit(X, Y, epochs=3, validation_data=(X, Y), callbacks=callbacks, **FIT).history
    assert_close(logs["loss"], plain.fit(X, Y, epochs=3, **FIT).history["loss"], 1e-6)
    assert loss_of(plain) != pytest.approx(logs["val_loss"][-1], rel=1e-2)
    for epoch, reported in enumerate(logs["val_loss"], 1):
        plain.load_weights(path.format(epoch=epoch))
        assert [reported, loss_of(plain)] == pytest.approx(
            [exact_loss(plain.get_weights())] * 2, 1e-4
        )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("monitor", ["val_loss", "loss"])
def test_the_weights_that_early_stopping_restores_have_their_statistics(order, monitor):
    # As the loss falls, its maximum is in the first epoch.
    stopping = keras.callbacks.EarlyStopping(monitor, mode="max", restore_best_weights=True)
    model, validation = network(), (X, Y) if monitor == "val_loss" else None
    callbacks = [stopping, Recalibrate((X, Y))][::order]
    model.fit(X, Y, epochs=5, validation_data=validation, callbacks=callbacks, **FIT)
    assert (stopping.best_epoch, stopping.stopped_epoch) == (0, 1)
    assert loss_of(model) == pytest.approx(exact_loss(model.get_weights()), 1e-4)


def test_an_endless_stream_is_read_once_and_only_so_far():
    read = itertools.count()
    stream = ((X[next(read) % 2 :: 2], Y[::2]) for _ in itertools.count())
    model, callback = network(), Recalibrate(stream, examples=100)
    model.fit(X, Y, epochs=2, callbacks=[callback], **FIT)
    assert next(read) == 2
    assert loss_of(model) == pytest.approx(exact_loss(model.get_weights()), 1e-4)

    # Outside `fit` it does nothing.
    model.layers[1].moving_mean.assign(np.ones(4))
    model.evaluate(X, Y, callbacks=[callback], verbose=0)
    assert model.layers[1].moving_mean.numpy().tolist() == [1] * 4


def test_a_run_that_diverges_goes_on_with_a_warning():
    with pytest.warns(UserWarning, match="(?s)not recalibrated.*NaN or infinity"):
        network(1e30).fit(X, Y, callbacks=[Recalibrate(X)], **FIT)


def test_a_fault_is_named_before_any_training():
    model, without_norm = network(), keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)])
    without_norm.compile("sgd", "mse")
    for each, data, words in [
        (model, X * np.nan, "`data` must give finite activations"),
        (model, X[:0], "`data` holds no examples"),
        (without_norm, X, "has no BatchNormalization or BatchWhitening"),
    ]:
        with pytest.raises(ValueError, match=words):
            each.fit(X, Y, callbacks=[Recalibrate(data)], **FIT)
        assert int(each.optimizer.iterations) == 0
    with pytest.raises(ValueError, match="`examples` must be an integer, 1 or more"):
        Recalibrate(X, examples=0)


def test_a_model_of_two_inputs_that_fit_builds():
    class Sum(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = BatchWhitening()

        def call(self, inputs):
            return self.norm(inputs[0] + inputs[1])

    (model := Sum()).compile("sgd", "mse")
    model.fit((X, 2 * X), X, callbacks=[Recalibrate((X, 2 * X))], **FIT)
    assert_close(model.norm.moving_mean.numpy(), 3 * X.mean(0), 1e-5)
