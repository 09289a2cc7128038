import gc
import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers
from keras.layers import BatchNormalization

from bwkeras import recalibrate
from bwkeras._inspect.norms import KerasNorm
from bwkeras.layers import BatchWhitening
from tests.keras.surgery.backends import also_on, cases, everywhere
from tests.support import networks, oracle
from tests.support.networks import assert_same_weights, data_for, predict, scramble, whitening

TIGHT = {"rtol": 1e-5, "atol": 1e-5}


def stack(*parts, shape=(6,)):
    return keras.Sequential([keras.Input(shape), *parts])


@pytest.fixture
def x(rng):
    """Sorted, so that no batch in order looks like the whole."""
    x = rng.normal(size=(257, 6)) @ rng.normal(size=(6, 6)) + 3
    return x[np.argsort(x[:, 0])].astype("float32")


class Batches(keras.utils.PyDataset):
    def __init__(self, x, length=3):
        super().__init__()
        self.parts, self.length = np.split(x, [100, 101]), length

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, index):
        return self.parts[index], np.zeros(len(self.parts[index]))


def tf_data(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays if len(arrays) > 1 else arrays[0]).batch(100)


FORMS = {
    "array": lambda x: x,
    "labelled array": lambda x: (x, x[:, 0]),
    "tf.data": tf_data,
    "labelled and weighted tf.data": lambda x: tf_data(x, x[:, 0], x[:, 1]),
    "tf.data of unknown length": lambda x: tf_data(x).filter(lambda batch: True),
    "PyDataset": Batches,
    "generator with an empty batch": lambda x: iter(np.split(x, [0, 200])),
}


@pytest.mark.parametrize("form", cases(FORMS, tensorflow=[0, 2], jax=[0]))
@everywhere
def test_statistics_are_those_of_the_whole_set_with_dropout_off(form, x):
    norms = [whitening()(), BatchNormalization()]
    inputs = keras.Input((6,))
    model = keras.Model(inputs, [norm(layers.Dropout(0.5)(inputs)) for norm in norms])
    recalibrate(model, FORMS[form](x))
    for norm in norms:
        np.testing.assert_allclose(norm.moving_mean.numpy(), x.mean(0, np.float64), **TIGHT)
    covariance = oracle.covariance_of(x)
    np.testing.assert_allclose(norms[1].moving_variance.numpy(), np.diag(covariance), **TIGHT)
    full, ragged = oracle.blocks(covariance + 1e-3 * np.eye(6), 4)
    np.testing.assert_allclose(norms[0].moving_covariance.numpy()[0], full, **TIGHT)
    np.testing.assert_allclose(norms[0].moving_covariance.numpy()[1, :2, :2], ragged, **TIGHT)


@pytest.mark.parametrize(("method", "estimate"), [("itn", "covariance"), ("pca", "whitening")])
@also_on("tensorflow")
def test_inference_then_whitens_the_whole_set(method, estimate, rng):
    x = (rng.normal(size=(50, 6, 4, 4)) * np.arange(1, 7)[:, None, None] + 100).astype("float32")
    model = stack(
        BatchWhitening(1, method=method, estimate=estimate, group_size=4), shape=(6, 4, 4)
    )
    recalibrate(model, x, batch_size=16)
    expected = oracle.whiten(x, method, axis=1, group_size=4)
    np.testing.assert_allclose(predict(model, x), expected.ravel(), atol=1e-4)


@pytest.mark.parametrize("shape", networks.SHAPES)
def test_only_the_statistics_change(shape, rng):
    model = scramble(shape(whitening()), rng)
    before = model.get_weights()
    recalibrate(model, data_for(model, rng))
    for weight, old in zip(model.weights, before, strict=True):
        assert np.array_equal(weight.numpy(), old) != weight.name.startswith("moving_")


def test_a_shared_layer_pools_its_calls(rng):
    inputs, norm = [keras.Input((3,)), keras.Input((3,))], BatchNormalization()
    left, right = rng.normal(size=(2, 90, 3)).astype("float32") + np.array([[[0]], [[5]]])
    recalibrate(keras.Model(inputs, [norm(x) for x in inputs]), [left, right], batch_size=32)
    np.testing.assert_allclose(norm.moving_variance.numpy(), np.r_[left, right].var(0), **TIGHT)


@also_on("tensorflow")
def test_subclassed_models_and_masks(x):
    model = networks.Subclassed(BatchNormalization)
    model.build(x.shape)
    recalibrate(model, x)
    np.testing.assert_allclose(model.norm.moving_variance.numpy(), x.var(0), **TIGHT)

    model = stack(layers.Masking(), BatchNormalization(), shape=(2, 6))
    recalibrate(model, np.stack([x, 0 * x], axis=1))
    np.testing.assert_allclose(model.layers[1].moving_variance.numpy(), x.var(0), **TIGHT)


def test_frozen_layers_are_kept_and_named(x):
    frozen, live = BatchNormalization(trainable=False, name="base"), BatchNormalization()
    with pytest.warns(UserWarning, match="`trainable = False`: 'base'"):
        recalibrate(stack(frozen, live), x)
    np.testing.assert_array_equal(frozen.moving_mean.numpy(), 0)
    np.testing.assert_allclose(live.moving_mean.numpy(), x.mean(0) / 1.001**0.5, **TIGHT)
    with pytest.raises(ValueError, match=r"No norm layer can be recalibrated.* frozen"):
        recalibrate(stack(frozen), x)


def interrupted(x):
    yield x
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (interrupted, KeyboardInterrupt, None),
        (lambda x: iter([x, np.nan * x]), ValueError, "'first' holds NaN .* in batch 2"),
        (lambda x: iter([x, x[:, :3]]), ValueError, r"\(257, 3\)"),
        (lambda x: x[:0], ValueError, "no examples"),
        (lambda x: iter([]), ValueError, "no samples"),
        (lambda x: tf_data(x).repeat(), ValueError, "never ends"),
        (lambda x: Batches(x, None), ValueError, "never ends"),
        (lambda x: "data.npy", TypeError, "Received: str"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(data, error, message, x, rng):
    model = scramble(stack(whitening()(name="first"), BatchNormalization()), rng)
    before, expected = model.get_weights(), predict(model, x)
    with pytest.raises(error, match=message):
        recalibrate(model, data(x))
    assert_same_weights(model.get_weights(), before)
    np.testing.assert_array_equal(predict(model, x), expected)
    assert not np.allclose(keras.ops.convert_to_numpy(model(x, training=True)).ravel(), expected)


@everywhere
def test_so_does_an_interrupt_while_the_results_are_stored(x, monkeypatch):
    model = stack(BatchNormalization(), BatchNormalization())
    before, store, stored = model.get_weights(), KerasNorm.store, []

    def fail_last(layer, *pooled):
        store(layer, *pooled)
        stored.append(layer)
        if len(stored) == 4:  # two for the only batch, two for good
            raise KeyboardInterrupt

    monkeypatch.setattr(KerasNorm, "store", fail_last)
    with pytest.raises(KeyboardInterrupt):
        recalibrate(model, x, batch_size=1000)
    assert_same_weights(model.get_weights(), before)


@pytest.fixture
def usual_collector():
    """The suite collects cycles rarely, and PyTorch 2.9 leaves each batch in one."""
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


@pytest.mark.usefixtures("usual_collector")
def test_memory_does_not_grow_with_the_stream(rng):
    model = stack(BatchNormalization(), shape=(256,))

    def peak(batches):
        tracemalloc.start()
        stream = (rng.standard_normal((1000, 256), np.float32) for _ in range(batches))
        recalibrate(model, stream, verbose=False)
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(4) + 10e6 > peak(40)  # A batch is 1 MB.


def test_progress_is_shown_unless_turned_off(x, capsys):
    model = stack(BatchNormalization())
    recalibrate(model, x, batch_size=100)
    assert "3/3" in capsys.readouterr().out
    recalibrate(model, x, verbose=False)
    assert not capsys.readouterr().out
