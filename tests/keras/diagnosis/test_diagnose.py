"""`diagnose` on Keras's models and data. The findings themselves are tested in tests/ref/tools."""

import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import BatchNormalization, Dropout

from bwkeras import diagnose
from bwkeras.layers import BatchWhitening
from tests.keras.surgery.backends import also_on, cases, everywhere
from tests.support import oracle
from tests.support.harness import to_numpy

EIGENVALUES = np.geomspace(0.1, 10, 8)


@pytest.fixture
def x(rng):
    return (oracle.with_spectrum(rng, 2048, EIGENVALUES) + 1).astype("float32")


def calibrated(x, *layers, name=None):
    """A model whose norms, of momentum 0, have seen all of ``x`` in training."""
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers], name=name)
    model(x, training=True)
    return model


def quick(model, data, batch_size=256):
    return diagnose(model, data, batch_size=batch_size, num_batches=4)


@pytest.mark.parametrize(
    "norm",
    cases(
        [lambda: BatchNormalization(momentum=0), lambda: BatchWhitening(momentum=0, group_size=3)],
        jax=[0],
    ),
)
@everywhere
def test_dropout_before_a_norm_is_flagged_and_the_model_is_unchanged(x, norm):
    model = calibrated(x, Dropout(0.5, seed=0), norm(), Dropout(0.5, seed=1))
    before = [variable.numpy() for variable in model.variables]
    (layer,) = quick(model, x).layers
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert "call" not in vars(model.layers[1])

    variance, noisy = x.var(axis=0), 2 * x.var(axis=0) + 1
    expected = np.sum(noisy / (noisy + variance)) / np.sum(variance / (noisy + variance))
    assert layer.variance_shift == pytest.approx(expected, rel=0.1)
    assert layer.dropout_shift == pytest.approx(expected, rel=0.1)
    assert layer.shift_cause == "dropout"


class Block(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.used, self.unused = BatchNormalization(1, name="used"), BatchWhitening(name="unused")

    def call(self, x):
        return self.used(x) + self.used(2 * x[:, :, :1])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = keras.Sequential([Block(name="block")], name="inner")

    def call(self, inputs):
        return self.inner(inputs["maps"] + inputs["offsets"])


@pytest.mark.parametrize(("channels", "is_advised"), [(3, True), (8, False)])
def test_a_convolution_of_pixels_gets_the_advice_on_patches(rng, channels, is_advised):
    layers = [keras.Input((2, 2, channels)), keras.layers.Conv2D(4, 1), BatchNormalization()]
    report = quick(keras.Sequential(layers), rng.normal(size=(32, 2, 2, channels)), 16)
    assert ("PatchWhitening" in str(report)) == is_advised


def test_nested_shared_and_channels_first_layers(rng):
    data = {"maps": rng.normal(size=(64, 3, 5)), "offsets": np.zeros((64, 3, 1))}
    model = Subclassed()
    model(data)
    report = quick(model, data, 16)
    assert [(layer.name, layer.features, layer.samples) for layer in report.layers] == [
        ("inner/block/used", 3, 80),
        ("inner/block/used (call 2)", 3, 16),
    ]
    assert report.notes == ("inner/block/unused is left out: the model did not call it.",)


@also_on("tensorflow")
def test_masked_positions_do_not_count(rng):
    x = (5 + rng.normal(size=(512, 4, 3))).astype("float32")
    x[:, 1:] = 0
    (layer,) = quick(calibrated(x, keras.layers.Masking(), BatchWhitening(momentum=0)), x).layers
    assert (layer.samples, layer.variance_shift) == pytest.approx((256, 1), rel=0.1)


class Batches(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return len(self.x) // 64

    def __getitem__(self, index):
        return self.x[64 * index : 64 * (index + 1)], np.zeros(64)


@also_on("tensorflow")
def test_every_form_of_data_gives_the_same_report(x):
    def endless():
        while True:
            yield from np.split(x, 8)

    model, labels = calibrated(x, BatchNormalization()), np.zeros(len(x))
    stream = tf.data.Dataset.from_tensor_slices((x, labels)).batch(100)
    forms = [(x, labels), [x], keras.ops.convert_to_tensor(x), Batches(x), stream, endless()]
    forms += [np.split(x, 4), [(part, labels[:512]) for part in np.split(x, 4)]]
    expected = quick(model, x, 512)
    assert [quick(model, data, 512) for data in forms] == [expected] * len(forms)


def test_memory_does_not_grow_with_the_data(x):
    model, large = calibrated(x, BatchNormalization()), np.tile(x, (1000, 1))
    quick(model, x)
    tracemalloc.start()
    quick(model, large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 10


def test_bad_input_is_named_and_leaves_the_model_working(x):
    model = calibrated(x, BatchNormalization())
    expected = to_numpy(model(x))
    with pytest.raises(ValueError, match="has no BatchNormalization or BatchWhitening layer"):
        quick(calibrated(x, Dropout(0.5)), x)
    with pytest.raises(ValueError, match="`batch_size` must be at most half of the 100 examples"):
        quick(model, x[:100])
    with pytest.raises(ValueError, match=r"example \d+ holds NaN"):
        quick(model, x * np.nan)
    with pytest.raises(ValueError, match=r"shape"):
        quick(model, x[:, :3])
    with pytest.raises(TypeError, match="`data` must be an array"):
        quick(model, "digits")
    with pytest.raises(ValueError, match="its input holds NaN or infinity"):
        quick(calibrated(x, keras.layers.Rescaling(np.inf), BatchNormalization()), x)
    assert "call" not in vars(model.layers[0])
    np.testing.assert_array_equal(to_numpy(model(x)), expected)


@also_on("tensorflow")
def test_the_rounding_of_half_precision_is_no_rank(x):
    narrow = keras.layers.Dense(16, dtype="mixed_bfloat16")
    model = calibrated(x, narrow, BatchNormalization(dtype="mixed_bfloat16"))
    assert quick(model, x).layers[0].rank == 8


def test_following_the_advice_erases_no_small_feature(x):
    x = x * np.float32([1000, *[1] * 7])
    model = calibrated(x, BatchNormalization(momentum=0))
    new = quick(model, x).apply(model, x, keep_predictions=False)
    assert isinstance(new.layers[0], BatchWhitening)
    [covariance] = oracle.covariances(x, shrinkage="auto", samples=256)
    expected = (x - x.mean(0)) @ oracle.whitening_matrix(covariance, "itn-cor").T
    oracle.assert_close(to_numpy(new(x)), expected, 1e-3)
