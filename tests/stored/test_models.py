"""Models saved by earlier releases, on each backend, open with the same predictions."""

import json
import pickle
import zipfile

import keras
import numpy as np
import pytest

from bwkeras import layers
from tests.support.harness import BACKEND, OLD_KERAS, to_numpy
from tests.support.oracle import DATA, ESTIMATES, assert_close

MODELS, CLASSES, DEFAULTS = DATA / "models", DATA / "classes", DATA / "defaults"
EXPECTED = dict(np.load(CLASSES / "expected.npz"))
X, LABELS = EXPECTED["x"], EXPECTED["labels"]
NEW_IN_KERAS = ("input_axes", "output_axes", "quantization_config")


@pytest.fixture
def load_class(tmp_path):
    """Keras 3.16 wrote these files. An older one gets a copy without the settings that it lacks."""

    def known(config):
        return {k: v for k, v in config.items() if k not in NEW_IN_KERAS or v is not None}

    def load(name):
        path = CLASSES / f"{name}.keras"
        if not OLD_KERAS:
            return keras.saving.load_model(path)
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / path.name, "w") as new:
            for member in set(old.namelist()) - {"config.json"}:
                new.writestr(member, old.read(member))
            config = json.loads(old.read("config.json"), object_hook=known)
            new.writestr("config.json", json.dumps(config))
        return keras.saving.load_model(tmp_path / path.name)

    return load


@pytest.mark.parametrize("recovery", ["scale_shift", "coloring"])
@pytest.mark.parametrize("estimate", ESTIMATES)
def test_stored_model_predicts_and_trains(estimate, recovery):
    name = f"{estimate}-{recovery}"
    with np.load(MODELS / "predictions.npz") as file:
        x, expected = file["x"], file[name]
    model = keras.saving.load_model(MODELS / f"{name}.keras")
    assert_close(model.predict_on_batch(x), expected, 1e-5)

    model.compile(
        keras.optimizers.SGD(0.01), "mse", run_eagerly=BACKEND == "tensorflow", jit_compile=False
    )
    assert np.isfinite(model.train_on_batch(x, expected))


def test_fitted_whitening_layers():
    model = keras.saving.load_model(DATA / "fitted" / "whitening.keras")
    with np.load(DATA / "fitted" / "expected.npz") as file:
        outputs = model.predict_on_batch(file["new"])
        for name in ("zca", "pca", "low_rank", "inverse"):
            assert_close(outputs[name].reshape(file[name].shape), file[name], 1e-5)


def test_patch_whitening():
    model = keras.saving.load_model(DATA / "saved" / "patches.keras")
    with np.load(DATA / "saved" / "expected.npz") as file:
        assert_close(model.predict_on_batch(file["images"]), file["patches"], 1e-5)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("conditional_coloring", [X, LABELS]), ("spectral_linear", X), ("uout", X)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_layers(name, inputs, load_class):
    model = load_class(name)
    assert_close(model.predict_on_batch(inputs), EXPECTED[name], 1e-5)


def test_uout_keeps_the_settings_that_only_training_shows(load_class):
    layer = load_class("uout").layers[0]
    assert (layer.beta, layer.seed) == (0.25, 7)


def test_weights_and_a_pickled_model():
    layer = layers.BatchWhitening(method="zca", group_size=2)
    fresh = keras.Sequential([keras.Input(X.shape[1:]), layer])
    fresh.load_weights(CLASSES / "batch_whitening.weights.h5")
    for model in (fresh, pickle.loads((CLASSES / "model.pickle").read_bytes())):
        assert_close(model.predict_on_batch(X), EXPECTED["batch_whitening"], 1e-5)


def test_weights_that_say_what_they_hold():
    def model(estimate, invert):
        norm = layers.BatchWhitening(method="zca", estimate=estimate)
        return keras.Sequential([keras.Input((4,)), layers.Whitening(invert=invert), norm])

    path = DATA / "stamped" / "model.weights.h5"
    (same := model("whitening", True)).load_weights(path)
    with np.load(DATA / "stamped" / "expected.npz") as file:
        assert_close(same.predict_on_batch(file["x"]), file["y"], 1e-5)
    for other in (model("covariance", True), model("whitening", False)):
        with pytest.raises(ValueError, match="These weights were saved with"):
            other.load_weights(path)


def test_a_gan_with_its_optimizers(load_class):
    gan = load_class("gan")
    generated = gan.generator.predict_on_batch([EXPECTED["noise"], LABELS])
    assert_close(generated, EXPECTED["generated"], 1e-4)
    logits = gan.discriminator.predict_on_batch([EXPECTED["images"], LABELS])
    assert_close(logits, EXPECTED["logits"], 1e-4)
    slots = np.concatenate([variable.numpy().ravel() for variable in gan.optimizer.variables])
    np.testing.assert_array_equal(slots.astype("float32"), EXPECTED["optimizer"])
    assert (gan.n_dis, gan.batch_size, gan.generator_batch_size, gan.seed) == (2, 8, 12, 3)
    assert gan.get_compile_config()["loss"] == "non_saturating"


@pytest.mark.parametrize(
    ("layer", "shape", "names"),
    [
        (layers.BatchWhitening, (8, 3), "gamma beta moving_mean moving_covariance moving_steering"),
        (
            lambda: layers.BatchWhitening(momentum=0.9, shrinkage=0, estimate="whitening"),
            (8, 3),
            "gamma beta moving_mean moving_whitening",
        ),
        (
            lambda: layers.ConditionalColoring(2, num_bases=2),
            [(8, 3), (8,)],
            "gamma beta class_gamma class_beta mixture",
        ),
    ],
)
def test_weights_keep_their_names_order_and_attributes(layer, shape, names):
    (layer := layer()).build(shape)
    assert [weight.name for weight in layer.weights] == names.split()
    assert all(getattr(layer, weight.name) is weight for weight in layer.weights)


def default_layers(file_format, **settings):
    """The model of `defaults/`. Group whitening has kept its default."""
    x = keras.Input((5, 5, 6))
    norms = [layers.BatchWhitening(**settings)]
    if file_format > 1:
        norms += [layers.InstanceWhitening(**settings), layers.GroupWhitening()]
        norms += [layers.SwitchableWhitening(**settings)]
    return keras.Model(x, keras.layers.Concatenate()([norm(x) for norm in norms]))


@pytest.mark.parametrize("file_format", [1, 2])
def test_weights_of_the_first_default_keep_their_predictions(file_format, tmp_path):
    x, y = np.load(DEFAULTS / f"format{file_format}.npz").values()
    path = DEFAULTS / f"format{file_format}.weights.h5"
    (model := default_layers(file_format, method="itn")).load_weights(path)
    model.save_weights(tmp_path / "again.weights.h5")
    model.save(tmp_path / "again.keras")
    (again := default_layers(file_format, method="itn")).load_weights(tmp_path / "again.weights.h5")
    for each in (model, again, keras.saving.load_model(tmp_path / "again.keras")):
        assert_close(to_numpy(each(x)), y, 1e-5)
    with pytest.raises(ValueError, match="the default was `method='itn'`"):
        default_layers(file_format).load_weights(path)


def test_weights_that_name_their_method():
    x, y = np.load(DEFAULTS / "format3.npz").values()
    (model := default_layers(3)).load_weights(DEFAULTS / "format3.weights.h5")
    assert_close(to_numpy(model(x)), y, 1e-5)


@pytest.mark.parametrize("kind", ["Batch", "Instance", "Group", "Switchable"])
@pytest.mark.parametrize(
    ("saved", "loading", "cure"),
    [
        ({"method": "zca"}, {"method": "itn"}, "method='zca'"),
        ({"method": "zca"}, {}, "method='zca'"),
        ({"method": "itn-cor"}, {"method": "itn"}, "method='itn-cor'"),
        ({"iterations": 7}, {}, "iterations=7"),
        ({"method": "itn", "iterations": 7}, {"method": "pca"}, "method='itn', iterations=7"),
    ],
)
def test_weights_of_other_settings_are_refused(kind, saved, loading, cure, tmp_path):
    def model(**settings):
        layer = getattr(layers, f"{kind}Whitening")(**settings)
        return keras.Sequential([keras.Input((40, 4)), layer])

    model(**saved, beta_initializer="ones").save_weights(path := tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match=f"Build the layer with `{cure}`"):
        (other := model(**loading)).load_weights(path)
    assert not other.layers[0].beta.numpy().any()
    model(**saved).load_weights(path)
