"""The preprocessing layer: adapting, converting, saving and refusing."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bwref
from bwkeras.layers import Whitening
from bwref.sklearn import Whitener
from tests.support import fitted_oracle as reference
from tests.support.fitted_oracle import METHODS, skewed
from tests.support.harness import BACKEND, float64, run, to_numpy
from tests.support.oracle import assert_close

NOT_ADAPTED = "has no statistics yet"


@pytest.fixture
def x(rng):
    return skewed(rng, 50, 6).astype(np.float32)


def adapted(data, *args, **kwargs):
    layer = Whitening(*args, **kwargs)
    layer.adapt(data)
    return layer


def model_of(layer, shape=(6,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, layer(inputs))


class Batches(keras.utils.PyDataset):
    def __init__(self, x, num_batches=4):
        super().__init__()
        self.x, self.length = x, num_batches

    @property
    def num_batches(self):
        return self.length

    def __getitem__(self, index):
        batch = self.x[16 * index : 16 * index + 16]
        return batch, np.zeros(len(batch))


@keras.saving.register_keras_serializable(package="tests")
class WhiteningBlock(keras.layers.Layer):
    """Keras finds its output shape by tracing `call`, before any weights are loaded."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.whitening = Whitening()

    def build(self, input_shape):
        self.whitening.build(input_shape)

    def call(self, inputs):
        return self.whitening(inputs)


@pytest.mark.parametrize("method", METHODS)
def test_equals_the_definition_and_inverts(x, method):
    settings = {"epsilon": 0.1, "ddof": 1, "shrinkage": "ledoit-wolf"}
    y = adapted(x, method, **settings)(x)
    assert_close(to_numpy(y), reference.whiten(x, x, method, **settings), 1e-5)
    assert_close(to_numpy(adapted(x, method, invert=True, **settings)(y)), x, 1e-5)


def test_without_centring(x):
    expected = x @ reference.uncentred_matrix(x, "zca").T
    converted = Whitening.from_transform(bwref.fit_whitening(x, center=False))
    assert_close(to_numpy(converted(x)), expected, 1e-5)
    assert_close(to_numpy(adapted(x, **converted.get_config())(x)), expected, 1e-5)


SOURCES = {
    "tensor": keras.ops.convert_to_tensor,
    "rows": lambda x: x.tolist(),
    "labelled": lambda x: (x, x[:, 0]),
    "batches": lambda x: [x[:1], x[1:]],
    "loader": lambda x: ([keras.ops.array(part), part[:, 0]] for part in np.split(x, 2)),
    "tf.data": lambda x: tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(16),
    "unbatched tf.data": tf.data.Dataset.from_tensor_slices,
    "PyDataset": Batches,
    "moments": bwref.moments,
}


@pytest.mark.parametrize("source", SOURCES)
def test_sources(x, source):
    assert_close(to_numpy(adapted(SOURCES[source](x))(x)), reference.whiten(x, x, "zca"), 1e-5)


def test_gradient_in_every_mode(x, mode):
    dy = x[::-1].copy()
    step = run(model_of(adapted(x)), x, dy, mode, shape=(None, 6))
    assert_close(step.y, reference.whiten(x, x, "zca"), 1e-5)
    assert_close(step.dx, dy @ reference.matrix(x, "zca"), 1e-5)
    assert step.d_weights == []


@pytest.mark.parametrize("axis", [1, (1, 2), (-2, -1), (1, 2, 3)], ids=str)
@pytest.mark.parametrize(("method", "n_components"), [("zca", None), ("pca", 2)])
def test_images(rng, method, n_components, axis):
    images = rng.integers(0, 256, (40, 3, 2, 2), np.uint8)
    settings = {"axis": axis, "n_components": n_components}
    transform = bwref.fit_whitening(images, method, **settings)
    y = transform.apply(images)
    for layer in (adapted(images, method, **settings), Whitening.from_transform(transform)):
        assert model_of(layer, images.shape[1:]).output_shape == (None, *y.shape[1:])
        assert_close(to_numpy(layer(images)), y, 1e-5)
    inverse = adapted(images, method, invert=True, **settings)
    assert model_of(inverse, y.shape[1:]).output_shape == (None, 3, 2, 2)
    assert_close(to_numpy(inverse(y)), transform.invert(y), 1e-5)


def test_a_whitener_of_flat_images_applies_to_whole_ones(x):
    layer = Whitening.from_transform(Whitener().fit(x), feature_shape=(2, 3), name="flat")
    expected = reference.whiten(x, x, "zca").reshape(-1, 2, 3)
    assert_close(to_numpy(layer(x.reshape(-1, 2, 3))), expected, 1e-5)
    assert layer.name == "flat"


@pytest.mark.parametrize("max_rank", [None, 4, 5])
def test_fewer_samples_than_features(x, max_rank):
    layer = adapted(x[:4], "zca-cor", epsilon=0.1, max_rank=max_rank)
    assert_close(to_numpy(layer(x)), reference.whiten(x[:4], x, "zca-cor", epsilon=0.1), 1e-5)


def test_the_low_rank_form_is_kept(rng):
    wide = rng.normal(size=(3, 20_000))
    transform = bwref.fit_whitening(wide)
    layer = Whitening.from_transform(transform)
    assert_close(to_numpy(layer(wide)), transform.apply(wide), 1e-4)
    assert layer.count_params() < 7 * 20_000
    with pytest.raises(ValueError, match="Give `max_rank`"):
        adapted(wide)


@pytest.mark.parametrize(("rows", "max_rank"), [(50, None), (4, 4)])
def test_features_in_any_units(x, rows, max_rank):
    scales = np.float32([1e8, 1, 10, 1, 1e3, 1])
    x = x[:rows] * scales
    layer = adapted(x, max_rank=max_rank)
    y = to_numpy(layer(x))
    values = np.linalg.eigvalsh(np.cov(y.T, ddof=0))[::-1]
    assert_close(values, np.arange(6) < rows - 1, 1e-5)
    assert_close(to_numpy(adapted(x, max_rank=max_rank, invert=True)(y)) / scales, x / scales, 1e-5)


def test_max_rank_refuses_what_its_form_would_get_wrong(x):
    x = x[:4, [0, 0, 1, 2, 3, 4]] * np.float32([1e8, 3e7, 1, 1, 1, 1])
    with pytest.raises(ValueError, match="scales differ too much"):
        adapted(x, max_rank=4)
    y = to_numpy(adapted(x)(x))
    assert_close(y @ y.T / 4, np.eye(4) - 1 / 4, 1e-5)


def test_precision(x):
    far = x + np.float32(1000)
    y = adapted(far, dtype="mixed_float16")(far)
    assert keras.backend.standardize_dtype(y.dtype) == "float16"
    assert_close(to_numpy(y), reference.whiten(far, far, "zca"), 1e-3)
    with float64():
        y = adapted(x, dtype="float64")(x.astype(np.float64))
        assert_close(to_numpy(y), reference.whiten(x, x, "zca"), 1e-12)


def test_adapting_inside_a_model_replaces_the_statistics_and_training_does_not(x):
    model = keras.Sequential([keras.Input((6,)), layer := Whitening(), keras.layers.Dense(1)])
    first = model_of(layer)
    for data in (x[:20], x):
        layer.adapt(data)
        assert_close(first.predict_on_batch(x), reference.whiten(data, x, "zca"), 1e-5)
    model.compile(keras.optimizers.SGD(0.4), "mse")
    losses = model.fit(x, x[:, :1], batch_size=50, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < 1e-6 * losses[0]  # On white inputs, descent is as fast in every direction.
    assert_close(first.predict_on_batch(x), reference.whiten(x, x, "zca"), 1e-5)


def test_runs_in_a_tf_data_pipeline_on_any_backend(x):
    (y,) = tf.data.Dataset.from_tensor_slices(x).batch(64).map(adapted(x))
    assert_close(y.numpy(), reference.whiten(x, x, "zca"), 1e-5)


def test_passes_a_mask_on():
    inputs = keras.Input((4,), dtype="int32")
    y = Whitening()(keras.layers.Embedding(9, 3, mask_zero=True)(inputs))
    assert y._keras_mask.shape == (None, 4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "pca", "n_components": 2}, {"max_rank": 4, "epsilon": 0.1, "invert": True}],
    ids=str,
)
def test_saves_with_the_model(x, tmp_path, settings):
    model = model_of(adapted(x[:4], **settings))
    expected = model.predict_on_batch(x)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    fresh, clone = model_of(Whitening(**settings)), keras.models.clone_model(model)
    fresh.load_weights(tmp_path / "model.weights.h5")
    clone.set_weights(model.get_weights())
    for restored in (keras.saving.load_model(tmp_path / "model.keras"), fresh, clone):
        np.testing.assert_array_equal(restored.predict_on_batch(x), expected)


def test_loads_inside_a_custom_layer(x, tmp_path):
    model = model_of(block := WhiteningBlock())
    block.whitening.adapt(x)
    model.save(tmp_path / "model.keras")
    y = keras.saving.load_model(tmp_path / "model.keras").predict_on_batch(x)
    assert_close(y, reference.whiten(x, x, "zca"), 1e-5)


def test_the_frameworks_own_checkpoint_counts_as_loading(x, tmp_path):
    model, fresh = model_of(adapted(x)), model_of(Whitening())
    if BACKEND == "tensorflow":
        tf.train.Checkpoint(fresh).restore(tf.train.Checkpoint(model).save(tmp_path / "c"))
    elif BACKEND == "torch":
        # Its keys hold the layers' names.
        values = model.state_dict().values()
        fresh.load_state_dict(dict(zip(fresh.state_dict(), values, strict=True)))
    else:
        for each in (model, fresh):
            each.compile("sgd", "mse")
        tree = keras.tree.pack_sequence_as(
            fresh.get_state_tree(), keras.tree.flatten(model.get_state_tree())
        )
        fresh.set_state_tree(tree)
    assert_close(fresh.predict_on_batch(x), reference.whiten(x, x, "zca"), 1e-5)


def test_use_before_adapting(x, tmp_path):
    model = model_of(Whitening())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for use in (Whitening(), model, model.predict_on_batch, loaded.predict_on_batch):
        with pytest.raises(RuntimeError, match=NOT_ADAPTED):
            use(x)
    with pytest.raises(RuntimeError, match=NOT_ADAPTED):
        tf.data.Dataset.from_tensors(x).map(Whitening())


def test_refused_data_leave_the_layer_as_it_was(x):
    layer = adapted(x)
    for data, error, message in [
        ([x, x * np.nan], ValueError, "NaN"),
        (x[:, :5], ValueError, r"shape \(6,\), but `data` has \(5,\)"),
        (tf.data.Dataset.from_tensors(x).repeat(), ValueError, "never ends"),
        (Batches(x, None), ValueError, "never ends"),
        (iter([]), ValueError, "no chunks"),
        (tf.data.Dataset.from_tensors({"x": x}), TypeError, "a dict of"),
        (tf.data.Dataset.from_tensors(({"x": x}, x)), TypeError, "a dict of"),
        ("x.npy", TypeError, "must be an array"),
    ]:
        with pytest.raises(error, match=message):
            layer.adapt(data)
    assert_close(to_numpy(layer(x)), reference.whiten(x, x, "zca"), 1e-5)
    with pytest.raises(ValueError, match="must have 6 features"):
        layer(x[:, :5])


def test_refused_settings(x):
    for make, message in [
        (lambda: Whitening("white"), "`method`"),
        (lambda: Whitening("pca", n_components=0.9), "an integer for PCA"),
        (lambda: Whitening("pca", max_rank=3), "`max_rank` must be None"),
        (lambda: Whitening(axis=None), "`axis`"),
        (lambda: Whitening(feature_shape=(2, 3)), "`feature_shape`"),
        (lambda: adapted(x, max_rank=3), "`max_rank` must be None for these 50 samples"),
        (lambda: model_of(Whitening(), (None,)), "known, positive length"),
        (lambda: model_of(Whitening("pca", invert=True)), "Call `adapt` first"),
        (lambda: Whitening.from_transform(Whitener()), "not fitted"),
        (lambda: Whitening.from_transform(Whitener().fit(x), feature_shape=(5,)), "6 features"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    with pytest.raises(TypeError, match="Received: ndarray"):
        Whitening.from_transform(x)
