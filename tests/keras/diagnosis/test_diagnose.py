"""`diagnose` on models whose activations are known."""

import json
import tracemalloc
from html.parser import HTMLParser

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import BatchNormalization, Dropout

import bwref
from bwkeras import diagnose
from bwkeras.layers import BatchWhitening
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


@pytest.mark.slow
def test_conditioning_and_noise(x):
    x = np.hstack([x, x[:, :2]])
    model = calibrated(x, BatchWhitening(momentum=0, method="zca", name="norm"))
    (layer,) = diagnose(model, x, batch_size=128, num_batches=40).layers
    assert (layer.name, layer.features, layer.rank) == ("norm", 10, 8)
    assert (layer.samples, layer.samples_per_feature) == (128, 12.8)
    values = np.linalg.eigvalsh(oracle.covariance_of(x))
    assert layer.condition_before == pytest.approx(values[-1] / values[2], rel=0.1)
    assert 1 <= layer.condition_after < 1.15
    assert (layer.variance_shift, layer.mean_shift) == pytest.approx((1, 0), abs=0.03)
    assert layer.shift_cause is None

    measured = {(c.method, c.group_size): c.snd for c in layer.candidates}
    assert {size for _, size in measured} == {1, 4, 10}
    for method, size in [("bn", 1), ("zca", 4), ("itn-cor", 10), ("cholesky", 4)]:
        expected = bwref.snd(
            x, method, batch_size=128, group_size=size, epsilon=1e-3, rng=0, num_batches=40
        )
        assert measured[method, size] == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    "norm",
    [
        lambda: BatchNormalization(momentum=0),
        lambda: BatchWhitening(momentum=0, group_size=3),
        lambda: BatchWhitening(momentum=0, method="bn", estimate="whitening"),
    ],
)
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


def test_other_data_is_flagged_but_dropout_is_not_blamed(x):
    (layer,) = quick(calibrated(x, BatchNormalization(momentum=0), Dropout(0.5)), 2 * x).layers
    assert (layer.variance_shift, layer.dropout_shift) == pytest.approx((4, 1), rel=0.05)
    assert layer.shift_cause == "statistics"


@pytest.mark.slow
def test_suggestions_follow_the_batch_size_and_the_correlation(rng):
    x = oracle.with_spectrum(rng, 4096, np.geomspace(0.01, 10, 64)).astype("float32")
    model = calibrated(x, BatchNormalization())
    sizes = [quick(model, x, m).layers[0].suggestion.group_size for m in (4, 64, 2048)]
    assert 1 == sizes[0] < sizes[1] <= sizes[2] == 64
    suggestion = quick(model, rng.normal(size=x.shape), 2048).layers[0].suggestion
    assert (suggestion.method, "correlated" in suggestion.reason) == ("bn", True)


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


def test_saved_forms_keep_names_as_text(x, tmp_path):
    name = "<img src=x onerror=\"alert('$\\bad$')\">&amp;"
    model = calibrated(x, keras.layers.Identity(), BatchNormalization())
    model.name = model.layers[1].name = name
    report = quick(model, 0 * x)  # A constant input must not put NaN into the JSON either.
    for suffix in ("json", "HTML", "png"):
        report.save(tmp_path / f"report.{suffix}")
    document = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (document["format_version"], document["layers"][0]["name"]) == (1, name)
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
    assert name in str(report)

    for page in ((tmp_path / "report.HTML").read_text("utf-8"), report._repr_html_()):
        parser, sources, texts = HTMLParser(), [], []
        parser.handle_starttag = lambda tag, attributes, s=sources: s.append(
            dict(attributes).get("src")
        )
        parser.handle_data = texts.append
        parser.feed(page)
        assert texts.count(name) == 4
        assert all(source.startswith("data:image/png") for source in sources if source)
    with pytest.raises(ValueError, match=r"`path` must be a name that ends in .json"):
        report.save(tmp_path / "report.txt")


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


def test_the_rounding_of_half_precision_is_no_rank(x):
    narrow = keras.layers.Dense(16, dtype="mixed_bfloat16")
    model = calibrated(x, narrow, BatchNormalization(dtype="mixed_bfloat16"))
    assert quick(model, x).layers[0].rank == 8


def test_no_finding_depends_on_the_units(x):
    # Only the small features have shifted, and the large one must not hide that.
    def findings(units):
        model = calibrated(x * units, BatchNormalization(momentum=0))
        layer = quick(model, x * units * [1, *[2] * 7]).layers[0]
        assert (layer.rank, layer.shift_cause) == (8, "statistics")
        assert (layer.suggestion.method, layer.suggestion.group_size) == ("itn-cor", 8)
        return [layer.variance_shift, layer.mean_shift, layer.candidates[-1].relative_snd]

    equal, unequal = np.full(8, 10, "float32"), np.float32([1e9, *[10] * 7])
    assert findings(unequal) == pytest.approx(findings(equal), rel=1e-3)


def test_following_the_advice_erases_no_small_feature(x):
    x = x * np.float32([1000, *[1] * 7])
    model = calibrated(x, BatchNormalization(momentum=0))
    new = quick(model, x).apply(model, x, keep_predictions=False)
    assert isinstance(new.layers[0], BatchWhitening)
    assert to_numpy(new(x)).std(axis=0).min() > 0.8


def test_whitening_is_not_suggested_where_dropout_shifts_the_variance(x):
    model = calibrated(x, Dropout(0.5, seed=0), BatchNormalization(momentum=0))
    suggestion = quick(model, x).layers[0].suggestion
    assert (suggestion.method, "dropout" in suggestion.reason) == ("bn", True)
