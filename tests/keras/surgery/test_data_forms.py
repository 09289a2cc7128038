"""What `fit` and `predict` take, the functions on models take too, or refuse with a true reason."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

from bwkeras import convert, diagnose, freeze, recalibrate
from tests.keras.surgery.backends import also_on
from tests.support.harness import BACKEND
from tests.support.networks import predict
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = (4 * np.random.default_rng(0).normal(size=(64, 6)) + np.arange(64)[:, None] / 8).astype(
    "float32"
)
A, B = np.split(X, 2)


def single(outputs=1):
    return keras.Sequential([keras.Input((6,)), layers.BatchNormalization(), layers.Dense(outputs)])


def double():
    inputs = [keras.Input((6,)), keras.Input((6,))]
    return keras.Model(inputs, layers.BatchNormalization()(inputs[0] + 2 * inputs[1]))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = layers.BatchNormalization()

    def build(self, shapes):
        self.norm.build(shapes[0])

    def call(self, inputs):
        return self.norm(inputs[0] + 2 * inputs[1])


def subclassed():
    (model := Subclassed())((X, X))
    return model


class AddIfGiven(layers.Layer):
    def call(self, x, other=None):
        return x if other is None else x + other


def optional():
    inputs = [keras.Input((6,)), keras.Input((6,), optional=True)]
    return keras.Model(inputs, layers.BatchNormalization()(AddIfGiven()(*inputs)))


def built_by_a_call():
    (model := keras.Sequential([layers.BatchNormalization()]))(X[:5])
    return model


def on_one_column():
    return keras.Sequential([keras.Input((1,)), layers.BatchNormalization(), layers.Dense(3)])


FORMS = {
    "another batch size than the first call's": (built_by_a_call, X, X),
    "integer labels shaped like the inputs": (single, (X, (X > 0).astype(int)), X),
    "a series": (on_one_column, pd.Series(X[:, 0]), X[:, :1]),
    "a tuple of two batches": (single, (A, B), X),
    "a tuple of three": (lambda: single(6), tuple(np.split(X, [20, 40])), X),
    "a tuple of four": (lambda: single(6), tuple(np.split(X, 4)), X),
    "a tuple of labelled batches": (single, ((A, A[:, 0]), (B, B[:, 0])), X),
    "an autoencoder's pair": (lambda: single(6), (X, X), X),
    "nested lists": (single, X.tolist(), X),
    "a mixed data frame": (single, pd.DataFrame(X).astype({0: object}), X),
    "CSR": (single, scipy.sparse.csr_matrix(X), X),
    "labelled COO": (single, (scipy.sparse.coo_array(X), X[:, 0]), X),
    "sparse batches": (single, [scipy.sparse.csc_matrix(part) for part in (A, B)], X),
    "a sparse tensor": (single, tf.sparse.from_dense(X), X),
    "nothing masked": (single, np.ma.array(X, mask=False), X),
    "two labelled batches of two inputs": (double, [((A, A), A), ((B, B), B)], 3 * X),
    "two batches of two inputs": (double, [[A, A], [B, B]], 3 * X),
    "one batch of two inputs": (double, [(X, -X)], -X),
    "a subclassed model's tuple": (subclassed, (X, -X), -X),
    "and with labels": (subclassed, ((X, -X), X), -X),
    "and in batches": (subclassed, [(A, -A), (B, -B)], -X),
    "an optional input": (optional, [X, None], X),
}


@pytest.mark.parametrize("form", FORMS if BACKEND == "torch" else ["CSR", "a sparse tensor"])
@also_on("tensorflow")
def test_every_example_is_read(form):
    make, data, seen = FORMS[form]
    model = make()
    recalibrate(model, data, batch_size=24, verbose=False)
    [norm] = (layer for layer in model.layers if isinstance(layer, layers.BatchNormalization))
    assert_close(norm.get_weights()[2:], [seen.mean(0), seen.var(0)], 1e-5)


@pytest.mark.filterwarnings("ignore:The frozen model has")
@pytest.mark.parametrize("form", ["an optional input", "CSR"])
def test_the_other_functions_read_them_too(form):
    make, data, _ = FORMS[form]
    model, dense = make(), X if form == "CSR" else data
    frozen = freeze(convert(model, data=data, recovery="coloring", verbose=False), data=data)
    assert_close(predict(frozen, dense), predict(model, dense), 1e-4)
    assert diagnose(model, data, batch_size=16, num_batches=4).layers[0].rank == 6


@pytest.mark.parametrize(
    ("make", "width", "reading", "seen"),
    [
        (lambda: single(6), 6, "labels", A),
        (on_one_column, 1, "labels", A),
        (single, 6, "batches", X),
    ],
    ids=["dense labels", "sparse labels", "a loss of the user's own"],
)
def test_a_pair_that_could_be_labels_or_batches_is_reported(make, width, reading, seen):
    (model := make()).compile(loss="mse")
    with pytest.warns(
        UserWarning, match=f"another batch. It is read as .*{reading}.*. To"
    ) as caught:
        recalibrate(model, (A[:, :width], B[:, :width]), verbose=False)
    assert_close(model.get_weights()[2], seen[:, :width].mean(0), 1e-5)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (single, np.ma.masked_greater(X, 9), "has masked entries"),
        (single, [np.ma.masked_greater(part, 9) for part in (A, B)], "has masked entries"),
        (single, tf.RaggedTensor.from_tensor(X), "is ragged"),
        (double, [(A, A, A, A)], "the model's 2 input array"),
        (single, ["x.npy"], "Received: a str"),
        (
            lambda: keras.Sequential(
                [keras.Input((6, 1), 10), layers.GRU(2, stateful=True), layers.BatchNormalization()]
            ),
            X[..., None],
            "only batches of 10",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@also_on("tensorflow")
def test_a_refusal_gives_the_true_reason(make, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        recalibrate(make(), data, verbose=False)


def test_a_generator_may_reuse_its_buffer():
    def batches():
        buffer = np.empty_like(A)
        for buffer[:] in (A, B):
            yield buffer

    new = convert(single(), data=batches(), recovery="coloring", verbose=False)
    assert_close(new.layers[0].moving_mean.numpy(), X.mean(0), 1e-5)
