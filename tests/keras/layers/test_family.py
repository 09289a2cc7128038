"""Instance, group and switchable whitening as layers, and the functions under each backend."""

import keras
import numpy as np
import pytest
import scipy.linalg

import bwkeras
import bwref
from bwkeras.layers import GroupWhitening, InstanceWhitening, SwitchableWhitening
from tests.support import family, oracle
from tests.support.harness import MODES, in_every_mode, randomize, run, to_numpy
from tests.support.oracle import DATA, assert_close

LAYERS = {
    "instance": (InstanceWhitening, {"group_size": 4}),
    "group": (GroupWhitening, {"groups": 3}),
    "switchable": (SwitchableWhitening, {"group_size": 4}),
}
CASES = [("instance", "zca", True), ("group", "itn", True), ("switchable", "itn-cor", True)]
CASES += [("instance", "cholesky", False), ("group", "bn", False), ("switchable", "zca", False)]


def build(kind, **arguments):
    make, settings = LAYERS[kind]
    return make(**settings, **arguments)


def expected(kind, x, gamma=1, beta=0, mean_logits=None, covariance_logits=None, **others):
    logits = {} if mean_logits is None else {"logits": (mean_logits, covariance_logits)}
    return getattr(family, kind)(x, **LAYERS[kind][1], **logits, **others) * gamma + beta


@in_every_mode("kind, method, masked", CASES, CASES[:4], deal=True)
def test_values_and_gradients(rng, kind, method, masked, mode):
    x, dy = oracle.correlated(rng, (4, 6, 5, 6)).astype("float32"), rng.normal(size=(4, 6, 5, 6))
    mask = rng.random(x.shape[:-1]) < np.array([0.8, 0, 1, 0.7])[:, None, None] if masked else None
    three = {"statistics": ["batch", "instance", "layer"]} if kind == "switchable" else {}
    layer, shape = build(kind, method=method, **three), (None, None, None, 6)
    point = {"x": x, **randomize(layer, shape, rng)}
    given = np.where(mask[..., None], x, np.nan) if masked else x
    y, dx, d_weights = run(layer, given, dy, mode, mask=mask, shape=shape)
    assert_close(y, expected(kind, **point, method=method, mask=mask), 1e-4)
    for (name, value), gradient in zip(point.items(), [dx, *d_weights], strict=True):

        def loss(value, name=name):
            return np.sum(dy * expected(kind, **point | {name: value}, method=method, mask=mask))

        oracle.assert_gradient(gradient, loss, value, 1e-3)


@pytest.mark.parametrize("kind", LAYERS)
def test_channels_first_in_mixed_precision(rng, kind):
    x = (300 * oracle.correlated(rng, (3, 6, 30), 1)).astype("float16")
    y = run(build(kind, axis=1, dtype="mixed_float16"), x, mode=MODES[0]).y
    assert y.dtype == "float16"
    assert_close(y.swapaxes(1, 2), expected(kind, np.float64(x).swapaxes(1, 2)), 2e-3)


def test_switchable_statistics(rng):
    layer, x = (
        build("switchable", momentum=0.5, tied=True),
        oracle.correlated(rng, (3, 30, 6)).astype("float32"),
    )
    for batch in (x, np.full_like(x, np.inf), x[:0]):
        layer(batch, training=True)
    layer.trainable, rows = False, x.reshape(-1, 6)
    shrunk = scipy.linalg.block_diag(*oracle.covariances(rows, 4, 0, "auto"))
    running = (rows.mean(0) / 2, (shrunk + np.eye(6)) / 2)
    assert_close(
        to_numpy(layer(2 * x, training=True)), expected("switchable", 2 * x, running=running), 1e-4
    )
    assert [weight.name for weight in layer.weights][2:] == [
        "mean_logits",
        "moving_mean",
        "moving_covariance",
        "moving_steering",
    ]


def test_a_stored_model_loads_and_saves(tmp_path):
    stored = np.load(DATA / "family/expected.npz")
    keras.saving.load_model(DATA / "family/model.keras").save(tmp_path / "again.keras")
    model = keras.saving.load_model(tmp_path / "again.keras")
    assert_close(model.predict_on_batch(stored["x"]), stored["y"], 1e-4)


@pytest.mark.parametrize("kind", LAYERS)
def test_convert_recalibrate_freeze_and_diagnose(rng, kind):
    x = oracle.correlated(rng, (8, 30, 6)).astype("float32")
    norms = [keras.layers.BatchNormalization(epsilon=1e-5, name=name) for name in "ab"]
    norms[0].gamma_initializer = keras.initializers.Constant(2)
    old = keras.Sequential([keras.Input((30, 6)), *norms])
    new = bwkeras.convert(old, "a", to=kind, data=x, batch_size=8, verbose=False, **LAYERS[kind][1])
    assert_close(to_numpy(new.layers[0](x)), expected(kind, x, gamma=2), 1e-4)
    bwkeras.recalibrate(new, x := 3 * x + 1, verbose=False)
    assert_close(to_numpy(new.layers[0](x)), expected(kind, x, gamma=2), 1e-4)
    with pytest.raises(ValueError, match="'a' whiten each example"):
        bwkeras.freeze(new)
    with pytest.raises(ValueError, match="'a' go by each example's own"):
        bwkeras.diagnose(keras.Sequential([keras.Input((30, 6)), new.layers[0]]), x, batch_size=4)
    if keras.backend.backend() == "torch":  # The others take seconds to run it eagerly.
        [note] = bwkeras.diagnose(new, x, batch_size=4).notes
        assert note.startswith("a is left out")


class Applied(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x, training=None, mask=None):
        return self.function(x)


@in_every_mode("name", [["loss"], ["transfer"]], deal=True)
def test_the_functions_are_differentiable(rng, name, mode):
    x, dy = oracle.correlated(rng, (41, 8)), rng.normal(size=(41, 8))
    if name == "loss":
        # Its gradient comes back through an output of the input's shape.
        layer = Applied(
            lambda x: 0 * x + bwref.losses.whitening_mse([x[:, :4], x[:, 4:]], slice_size=20)
        )

        def right(x):
            return np.full(
                x.shape, family.whitening_mse(np.split(x, 2, 1), np.split(np.arange(41), [20]))
            )
    else:
        layer = Applied(lambda x: bwref.transfer(x, x * x))

        def right(x):
            root = np.linalg.inv(oracle.whitening_matrix(oracle.covariance_of(x * x), "zca"))
            return oracle.whiten(x, "zca", epsilon=0) @ root + (x * x).mean(0)

    y, dx, _ = run(layer, x, dy, mode, shape=(None, 8))
    assert_close(y, right(x), 1e-4)
    oracle.assert_gradient(dx, lambda x: np.sum(dy * right(x)), x, 1e-3)
