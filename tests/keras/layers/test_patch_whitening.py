"""The fixed first convolution. PyTorch's module covers the rest of the code that they share."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bwkeras
from bwkeras.layers import BatchWhitening, PatchWhitening
from tests.keras.surgery.test_export import FILES, FORMATS
from tests.support import hard_inputs
from tests.support.fitted_oracle import pictures, whiten_patches
from tests.support.harness import BACKEND, MODES, run, to_numpy
from tests.support.oracle import assert_close, assert_gradient


@pytest.fixture
def x(rng):
    return pictures(rng)


def adapted(data, *args, **kwargs):
    layer = PatchWhitening(*args, **kwargs)
    layer.adapt(data)
    return layer


def model_of(*layers, shape=(None, None, 3)):
    return keras.Sequential([keras.Input(shape), *layers])


def test_values_and_gradient_for_any_image_size(rng, x, mode):
    def expected(new):
        return whiten_patches(x, new, 3, 2) @ mixing

    # The harness traces for an output with the input's number of channels.
    mixing, dy = rng.normal(size=(27, 3)), rng.normal(size=(12, 2, 3, 3))
    model = model_of(adapted(x, 3, 2), keras.layers.Dense(3, use_bias=False))
    model.layers[1].set_weights([mixing])
    step = run(model, x, dy, mode, shape=(None, None, None, 3))
    assert_close(step.y, expected(x), 1e-5)
    assert_gradient(step.dx, lambda new: np.sum(dy * expected(new)), x, 1e-5, 1)
    assert len(step.d_weights) == 1  # the Dense layer's


# The images are 6 × 7, and "same" puts an odd pixel at the end.
PADDED = [
    ((3, 2), 1, ((1, 1), (0, 1))),
    (3, 2, ((0, 1), (1, 1))),
    ((1, 4), (2, 3), ((0, 0), (1, 2))),
]


@pytest.mark.parametrize(("size", "strides", "margins"), PADDED)
def test_it_pads_as_a_convolution_does(x, size, strides, margins, mode):
    far = x + np.float32(1000)
    layer = adapted(far, size, strides, "same")
    expected = whiten_patches(far, far, size, strides, margins=margins)
    conv = keras.layers.Conv2D(expected.shape[-1], size, strides, "same")
    assert layer.compute_output_shape(x.shape) == conv.compute_output_shape(x.shape)
    # The harness traces for an output with the input's number of channels.
    model = model_of(layer, keras.layers.Lambda(lambda y: y[..., :3]))
    step = run(model, far, expected[..., :3], mode, shape=(None, None, None, 3))
    assert_close(step.y, expected[..., :3], 1e-5)
    again = PatchWhitening.from_config(layer.get_config())
    again.set_weights(layer.get_weights())
    assert_close(to_numpy(again(far)), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("side", "count"), [(1, 1), (2, 2)])
def test_a_padded_layer_freezes(rng, x, side, count):
    model = model_of(adapted(x, 3, 2, "same"), conv := keras.layers.Conv2D(4, side))
    y = whiten_patches(x, x, 3, 2, margins=PADDED[1][2])
    expected = model_of(conv, shape=(None, None, 27)).predict_on_batch(y)
    assert frozen_kinds(model, x, expected) == ["Normalization", *["Conv2D"] * count]


def test_channels_first(x):
    moved = np.moveaxis(x, 3, 1)
    layer = adapted(moved, 2, method="pca", shrinkage=0.1, data_format="channels_first")
    expected = np.moveaxis(whiten_patches(x, x, 2, 1, "pca", 0.1), 3, 1)
    model = model_of(layer, shape=(3, 6, None))
    assert model.output_shape == (None, 12, 5, None)
    assert_close(model.predict_on_batch(moved), expected, 1e-5)


def test_sources_and_a_tf_data_pipeline(x):
    examples = tf.data.Dataset.from_tensor_slices((x, x[:, 0, 0, 0]))
    for data in (examples, examples.batch(5), (x, x[:, 0, 0, 0]), keras.ops.convert_to_tensor(x)):
        (y,) = tf.data.Dataset.from_tensors(x).map(adapted(data, 2))
        assert_close(y.numpy(), whiten_patches(x, x, 2), 1e-5)


# JAX compiles for each new shape, so it gets those that a wrapper could spoil.
@pytest.mark.parametrize(
    "check",
    [x for x in hard_inputs.FOR_FITTED if BACKEND != "jax" or x in hard_inputs.FOR_WRAPPERS],
)
def test_hard_inputs(check):
    def whiten(rows):  # Each is one patch.
        x = np.float32(rows).reshape(len(rows), 2, 2, -1)
        layer = model_of(adapted(x, 2, method="zca", shrinkage=1e-12), shape=x.shape[1:])
        step = run(layer, x, np.ones((len(x), 1, 1, rows.shape[1])), MODES[0])
        return step.y.reshape(rows.shape), step.dx

    check(whiten, "zca", True)


@pytest.mark.parametrize("scale", [1e-30, 1e15])
def test_extreme_magnitudes(x, scale):
    assert_close(to_numpy(adapted(scale * x, 2)(scale * x)), whiten_patches(x, x, 2), 1e-5)


def test_mixed_precision_rounds_only_the_output(x):
    y = adapted(far := x + np.float32(1000), 2, dtype="mixed_float16")(far)
    assert keras.backend.standardize_dtype(y.dtype) == "float16"
    assert_close(to_numpy(y), whiten_patches(far, far, 2), 1e-3)


def test_saves_with_the_model(x, tmp_path):
    model = model_of(layer := PatchWhitening(3, 2, method="pca", shrinkage=0.1))
    with pytest.raises(RuntimeError, match="no statistics yet"):
        model(x)
    layer.adapt(x)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(to_numpy(loaded(x)), whiten_patches(x, x, 3, 2, "pca", 0.1), 1e-5)
    loaded.layers[0].adapt(x[:6])
    assert_close(to_numpy(loaded(x)), whiten_patches(x[:6], x, 3, 2, "pca", 0.1), 1e-5)


def frozen_kinds(model, x, expected, tolerance=1e-5, **options):
    frozen = bwkeras.freeze(model, data=x, **options)
    assert_close(frozen.predict_on_batch(x), to_numpy(expected), tolerance)
    return [type(layer).__name__ for layer in frozen.layers]


@pytest.mark.slow
def test_freezes_to_a_convolution_that_rounds_only_the_output(x):
    model = model_of(adapted(far := x + np.float32(1000), 3, 2, dtype="mixed_float16"))
    kinds = frozen_kinds(model, far, whiten_patches(far, far, 3, 2), 1e-3)
    assert kinds == ["Normalization", "Conv2D", "Activation"]
    with pytest.raises(ValueError, match="no statistics yet"):
        bwkeras.freeze(model_of(PatchWhitening(2)))


@pytest.mark.parametrize(("padding", "count"), [("valid", 1), ("same", 2)])
def test_freeze_merges_it_with_a_convolution_that_does_not_pad(rng, x, padding, count):
    conv = keras.layers.Conv2D(
        4, (2, 3), (2, 1), padding, activation="relu", kernel_initializer="zeros"
    )
    model = model_of(adapted(far := x + np.float32(1000), 2), conv)
    conv.set_weights([rng.normal(size=weight.shape) for weight in conv.weights])
    expected = model_of(conv, shape=(None, None, 12)).predict_on_batch(whiten_patches(far, far, 2))
    assert frozen_kinds(model, far, expected) == ["Normalization", *["Conv2D"] * count]


@pytest.mark.slow
def test_freeze_with_a_norm_behind_it(x):
    conv = keras.layers.Conv2D(4, 1, kernel_initializer="ones")
    model = model_of(adapted(x, 2), conv, BatchWhitening(method="bn"))
    model.layers[2].set_weights([weight + 0.5 for weight in model.layers[2].get_weights()])
    assert frozen_kinds(model, x, y := model.predict_on_batch(x)) == ["Normalization", "Conv2D"]
    assert frozen_kinds(model, x, y, to="batch_norm")[0] == "PatchWhitening"


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_exports(x, kind, tmp_path):
    model, (name, run_file) = model_of(adapted(x, 3, 2), shape=x.shape[1:]), FILES[kind]
    model(x)
    signature = [keras.InputSpec("float32", x.shape)] if BACKEND == "torch" else None
    model.export(str(tmp_path / name), kind, verbose=False, input_signature=signature)
    assert_close(run_file(str(tmp_path / name), x), whiten_patches(x, x, 3, 2), 1e-5)


def test_refusals(x):
    layer = adapted(x, 2)
    for use, message in [
        (lambda: layer.adapt([x, x * np.nan]), "NaN"),
        (lambda: layer.adapt(x[..., :2]), r"shape \(images, height, width, 3\)"),
        (lambda: layer.adapt(tf.data.Dataset.from_tensors(x).repeat()), "never ends"),
        (lambda: model_of(PatchWhitening(2), shape=(6, 6)), "must have the shape"),
        (lambda: model_of(PatchWhitening(2), shape=(6, 6, None)), "must have the shape"),
        (lambda: model_of(PatchWhitening(7), shape=(6, 6, 3)), "at least 7"),
        (lambda: PatchWhitening(2, (1, 1, 1)), "`strides`"),
        (lambda: PatchWhitening(2, padding=1), "`padding`"),
        (lambda: PatchWhitening(2, data_format="NCHW"), "`data_format`"),
    ]:
        with pytest.raises(ValueError, match=message):
            use()
    assert_close(to_numpy(layer(x)), whiten_patches(x, x, 2), 1e-5)


def test_a_kernel_that_cannot_fit_is_refused_before_anything_is_allocated():
    words = "`kernel_size` must be at most 73 for 3 channels"
    with pytest.raises(ValueError, match=words):
        PatchWhitening(224, channels=3)
    with pytest.raises(ValueError, match=words):
        PatchWhitening(224).adapt(np.zeros((2, 224, 224, 3)))
