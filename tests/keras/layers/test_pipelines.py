"""The adapted layers in a ``tf.data`` pipeline and at the start of a model, on any backend."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from bwkeras.layers import PatchWhitening, Whitening
from tests.support import fitted_oracle as reference
from tests.support.harness import to_numpy
from tests.support.oracle import assert_close


@pytest.fixture
def images(rng):
    return np.uint8(20 * reference.pictures(rng) + 100)


def decoded(images, decode=tf.io.decode_png):
    """Single images, of which the graph knows no length."""
    files = [tf.io.encode_png(image) for image in images]
    return tf.data.Dataset.from_tensor_slices(files).map(decode)


def case(kind, images):
    """A layer, and its right output."""
    if kind == "patches":
        margins = ((0, 1), (1, 1))
        expected = reference.whiten_patches(images, images, 3, 2, margins=margins)
        return PatchWhitening(3, 2, "same"), expected
    if kind == "pixels":
        return Whitening(), reference.whiten(images.reshape(-1, 3), images, "zca")
    rows = images.reshape(len(images), -1)
    expected = reference.whiten(rows, rows, "zca", shrinkage=0.5).reshape(images.shape)
    return Whitening(axis=(1, 2, 3), shrinkage=0.5), expected


@pytest.mark.parametrize("decode_to_adapt", [tf.io.decode_png, tf.io.decode_image])
@pytest.mark.parametrize("kind", ["patches", "pixels", "whole images"])
def test_decoded_images_before_and_after_batching(images, kind, decode_to_adapt, caplog, capfd):
    (layer, expected), data = case(kind, images), decoded(images)
    layer.adapt(decoded(images, decode_to_adapt))
    for pipeline in (data.map(layer).batch(12), data.batch(12).map(lambda x: layer(x))):
        assert_close(next(iter(pipeline)).numpy(), expected, 1e-5)
    assert "AutoGraph" not in caplog.text + "".join(capfd.readouterr())


def test_an_unknown_rank_is_refused_with_the_cure(images):
    layer, expected = case("pixels", images)
    layer.adapt(images)
    with pytest.raises(ValueError, match="`expand_animations=False`"):
        decoded(images, tf.io.decode_image).map(layer)
    data = decoded(images, lambda file: tf.io.decode_image(file, expand_animations=False))
    assert_close(next(iter(data.map(layer))).numpy(), expected[0], 1e-5)


def test_one_example_has_its_channels_where_the_batches_had(images):
    x, layer = np.moveaxis(images[:, :3], 3, 1), Whitening(axis=1)  # as high as it has channels
    layer.adapt(x)
    (y,) = tf.data.Dataset.from_tensor_slices(x).map(layer).batch(12)
    assert_close(np.moveaxis(y, 1, 3), case("pixels", images[:, :3])[1], 1e-5)


def test_a_subclass_may_take_more_arguments():
    class Mine(Whitening):
        def call(self, inputs, training=False):
            return super().call(inputs)

    assert Mine()(keras.Input((6,)), training=False).shape == (None, 6)


def test_images_of_unlike_sizes_are_adapted_to(images):
    layer = PatchWhitening(1)
    layer.adapt(decoded([images[0], images[1, :4]]))
    pixels = np.concatenate([images[:1], images[1:2, :4]], axis=1)
    assert_close(to_numpy(layer(images)), reference.whiten_patches(pixels, images, 1), 1e-5)


def test_one_row_is_taken_as_by_normalization(rng):
    layer, x = Whitening("pca", n_components=2), np.float32(reference.skewed(rng, 20, 4))
    layer.adapt(x)
    (y,) = tf.data.Dataset.from_tensor_slices(x).map(layer).batch(20)
    assert_close(y.numpy(), reference.whiten(x, x, "pca")[:, :2], 1e-5)


def test_a_sequential_model_without_an_input_does_not_round_the_data(rng):
    x = np.float32(rng.normal(size=(200, 4)) + 1000)
    layer = Whitening(dtype="mixed_float16")
    layer.adapt(x)
    y = keras.Sequential([layer]).predict_on_batch(x)
    assert y.dtype == np.float16
    assert_close(y, reference.whiten(x, np.float64(x), "zca"), 1e-3)
