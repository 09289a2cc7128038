import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

from bwkeras import freeze
from bwkeras._surgery import pointwise
from bwkeras.layers import BatchWhitening, Uout, Whitening
from tests.keras.surgery.backends import also_on, cases
from tests.support import networks, oracle
from tests.support.harness import OLD_KERAS
from tests.support.networks import data_for, kinds, predict, scramble, whitening

FIRST = {"data_format": "channels_first"}
NOT_LAST = ["EinsumDense", "BatchNormalization"] if OLD_KERAS else ["EinsumDense"]


def frozen_and_checked(model, rng, tolerance=2e-5):
    before = scramble(model, rng).get_weights()
    frozen, x = freeze(model), data_for(model, rng, 8)
    expected = predict(model, x)
    np.testing.assert_allclose(predict(frozen, x), expected, atol=tolerance * abs(expected).max())
    assert all(type(x).__module__.startswith("keras.") for x in networks.every_layer(frozen))
    assert not set(map(id, frozen.weights)) & set(map(id, model.weights))
    networks.assert_same_weights(model.get_weights(), before)
    return frozen


def stack(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts])


@pytest.mark.parametrize("recovery", ["scale_shift", "coloring"])
@pytest.mark.parametrize("shape", cases(networks.SHAPES, tensorflow=[0, 5]))
@also_on("tensorflow")
def test_every_shape_of_model_keeps_its_predictions(shape, recovery, rng):
    frozen_and_checked(shape(whitening(recovery=recovery)), rng)


@pytest.mark.parametrize(("method", "estimate"), [("itn", "covariance"), ("pca", "whitening")])
def test_the_folded_layer_is_the_formula(method, estimate, rng):
    norm = BatchWhitening(method=method, estimate=estimate, group_size=4, momentum=0)
    model = scramble(stack((7,), layers.Dense(6), norm), rng)
    x, (kernel, bias, gamma, beta, *_) = data_for(model, rng), model.get_weights()
    model(x, training=True)
    expected = oracle.whiten(x @ kernel + bias, method, group_size=4, gamma=gamma, beta=beta)
    kernel, bias = freeze(model).get_weights()
    np.testing.assert_allclose(x @ kernel + bias, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("shape", "make", "arguments"),
    [
        ((4, 5), lambda: layers.Dense(6, use_bias=False), {"center": False, "scale": False}),
        ((5,), lambda: layers.Dense(6, lora_rank=2), {}),
        ((6, 3), lambda: layers.Conv1D(6, 3, padding="causal", dilation_rate=2), {}),
        ((5, 5, 3), lambda: layers.Conv2D(6, 3, 2, "same", use_bias=False), {}),
        ((3, 3, 3, 2), lambda: layers.Conv3D(6, 2), {}),
        ((3, 5, 5), lambda: layers.Conv2D(6, 3, **FIRST), {"axis": -3}),
        ((3, 3, 6), lambda: layers.Conv2DTranspose(6, 3, 2), {}),
        ((5, 5, 3), lambda: layers.SeparableConv2D(6, 3), {"recovery": "coloring"}),
        ((5, 5, 4), lambda: layers.Conv2D(8, 3, groups=2), {}),
        ((5, 5, 3), lambda: layers.DepthwiseConv2D(3), {"method": "bn"}),
        ((5, 5, 2), lambda: layers.DepthwiseConv2D(3, depth_multiplier=4), {}),
    ],
)
def test_linear_layers_absorb_the_whitening(shape, make, arguments, rng):
    layer = make()
    if getattr(layer, "lora_rank", None):
        layer.build((None, *shape))
        layer.lora_kernel_b.assign(rng.normal(size=(2, 6)))
    frozen = frozen_and_checked(stack(shape, layer, whitening(**arguments)()), rng)
    unfolded = NOT_LAST if OLD_KERAS and "axis" in arguments else []
    assert kinds(frozen) == [type(layer).__name__, *unfolded]


@pytest.mark.parametrize(
    ("shape", "make", "arguments", "added"),
    [
        ((5,), lambda: layers.Dense(6, "relu"), {}, ["Dense"]),
        ((5, 5, 6), lambda: layers.DepthwiseConv2D(3), {}, ["Dense"]),
        ((5, 5, 4), lambda: layers.Conv2D(6, 3, groups=2), {}, ["Dense"]),
        ((5, 5, 4), lambda: layers.Conv2D(8, 3, groups=2), {"recovery": "coloring"}, ["Dense"]),
        ((6, 6), lambda: layers.Dense(6), {"axis": 1}, NOT_LAST),
        ((6, 3, 3), layers.ReLU, {"axis": 1}, NOT_LAST),
        ((2, 6, 3), lambda: layers.Dense(6), {"axis": 2}, NOT_LAST),
        ((6, 3), layers.ReLU, {"axis": 1, "method": "bn"}, ["BatchNormalization"]),
    ],
)
def test_otherwise_it_becomes_one_pointwise_layer(shape, make, arguments, added, rng):
    layer = make()
    frozen = frozen_and_checked(stack(shape, layer, whitening(**arguments)(name="w")), rng)
    assert kinds(frozen) == [type(layer).__name__, *added]
    assert frozen.layers[-1].name == "w"


@pytest.fixture(params=["installed", "old"])
def either_keras(request, monkeypatch):
    """The old one has the `add` of Keras on TensorFlow before 3.16, which prefers the last axis."""

    def add(x, bias):
        is_vector = [n for n in bias.shape if n > 1] == [x.shape[-1]]
        return x + (keras.ops.reshape(bias, [-1]) if is_vector else bias)

    if request.param == "old":
        monkeypatch.setattr(keras.ops, "add", add)
        monkeypatch.setattr(pointwise, "MISPLACES_BIASES", True)


@pytest.mark.usefixtures("either_keras")
@pytest.mark.parametrize(
    ("shape", "before", "axis"),
    [
        ((6, 6), layers.ReLU, 1),
        ((6, 6, 6), layers.ReLU, 2),
        ((3, 8, 8), lambda: layers.Conv2D(6, 3, use_bias=False, **FIRST), 1),
    ],
)
@also_on("tensorflow")
def test_the_shift_stays_on_its_axis_among_others_as_long(shape, before, axis, rng, tmp_path):
    model = stack(shape, before(), whitening(axis=axis)(name="w"))
    frozen_and_checked(model, rng).save(tmp_path / "frozen.keras")
    x, loaded = data_for(model, rng), keras.models.load_model(tmp_path / "frozen.keras")
    np.testing.assert_allclose(predict(loaded, x), predict(model, x), atol=1e-4)


@pytest.mark.usefixtures("either_keras")
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((3, 3, 1), {"axis": (2, 3)}),
        ((1, 3, 3), {"axis": (1, 2)}),
        ((2, 2, 3), {"axis": (1, 2), "method": "pca", "n_components": 3}),
    ],
)
@also_on("tensorflow")
def test_so_does_the_shift_of_a_fitted_layer(shape, arguments, rng):
    model = stack(shape, Whitening(**arguments))
    x = data_for(model, rng) + rng.normal(size=shape).astype("float32")
    model.layers[0].adapt(x)
    np.testing.assert_allclose(predict(freeze(model), x), predict(model, x), atol=1e-4)


def test_noise_between_does_not_stop_the_fold_and_uout_goes(rng):
    parts = [layers.Dense(6), layers.Dropout(0.5), Uout(), whitening()(), Uout(), layers.Dense(2)]
    frozen = frozen_and_checked(stack((5,), *parts), rng)
    assert kinds(frozen) == ["Dense", "Identity", "Dense"]


def test_an_output_that_is_read_twice_is_not_folded(rng):
    inputs = keras.Input((5,))
    x = layers.Dense(6)(inputs)
    frozen = frozen_and_checked(keras.Model(inputs, [x, whitening()()(x)]), rng)
    assert kinds(frozen) == ["Dense", "Dense"]


def test_a_shared_layer_is_folded_call_by_call(rng):
    assert kinds(frozen_and_checked(networks.siamese(whitening()), rng)).count("Dense") == 1
    inputs, dense, norm = keras.Input((6,)), layers.Dense(6), whitening()()
    x = keras.ops.tanh(whitening()()(dense(keras.ops.tanh(norm(dense(inputs))))))
    frozen_and_checked(keras.Model(inputs, norm(keras.ops.tanh(dense(x)))), rng)


def test_names_of_outputs_and_unknown_sizes_are_kept(rng):
    assert freeze(networks.named_ends(whitening())).output_names == ["first", "second"]
    model = scramble(
        stack((None, None, 3), layers.Conv2D(6, 3, activation="relu"), whitening()()), rng
    )
    x = rng.normal(size=(2, 7, 4, 3)).astype("float32")
    np.testing.assert_allclose(predict(freeze(model), x), predict(model, x), atol=1e-5)


@also_on("tensorflow")
def test_mixed_precision_is_kept(rng):
    half = {"dtype": "mixed_float16"}
    parts = [layers.Dense(6, **half), whitening(**half)(), layers.Dense(6, **half), whitening()()]
    frozen = frozen_and_checked(stack((5,), *parts), rng, tolerance=4e-3)
    assert [layer.compute_dtype for layer in frozen.layers] == ["float16", "float16", "float32"]


@pytest.mark.parametrize("nest", [False, True])
@also_on("tensorflow")
def test_a_mask_is_passed_on_and_reported(nest, rng):
    parts = [layers.Dense(6), whitening()(), layers.ReLU(), whitening()()]
    parts.append(layers.GlobalAveragePooling1D())
    parts = [keras.Sequential(parts)] if nest else parts
    inputs = keras.Input((6, 3))
    x = layers.Masking()(inputs)
    for layer in parts:
        x = layer(x)
    model = scramble(keras.Model(inputs, x), rng)
    with pytest.warns(UserWarning, match="A mask reaches"):
        frozen = freeze(model)
    x = data_for(model, rng)
    x[:, 4:] = 0
    np.testing.assert_allclose(predict(frozen, x), predict(model, x), atol=1e-5)


@pytest.mark.slow
def test_a_frozen_model_loads_where_bwkeras_cannot_be_imported(rng, tmp_path):
    model = scramble(networks.nested(whitening(recovery="coloring")), rng)
    model.compile("sgd", lambda y, z: z)
    x = data_for(model, rng)
    freeze(model).save(tmp_path / "frozen.keras")
    np.save(tmp_path / "x.npy", x)
    script = """
import sys
sys.modules["bwkeras"] = sys.modules["bwref"] = None
import keras, numpy as np
np.save("y.npy", keras.models.load_model("frozen.keras").predict(np.load("x.npy")))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy").ravel(), predict(model, x), atol=1e-4)


class Doubling(BatchWhitening):
    def call(self, x):
        return 2 * super().call(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: keras.Sequential([BatchWhitening()]), "is not built"),
        (
            lambda: stack((5,), networks.Block(BatchWhitening)),
            r"'hidden' is inside .*Functional API",
        ),
        (lambda: stack((2, 5), layers.TimeDistributed(BatchWhitening(name="w"))), "'w' is inside"),
        (lambda: stack((5,), Doubling(name="twice")), "'twice' is a Doubling"),
        (
            lambda: stack((2, 16400), layers.Masking(), whitening()(name="wide")),
            "'wide' follows no",
        ),
    ],
)
def test_what_cannot_be_frozen_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        freeze(make())


@pytest.mark.parametrize(
    ("shape", "before", "arguments", "expected"),
    [
        ((5,), lambda: layers.Dense(4), {}, ["Dense"]),
        ((5,), lambda: layers.Dense(4), {"method": "pca", "n_components": 2}, ["Dense"]),
        ((5, 3), lambda: layers.Conv1D(4, 2), {"method": "cholesky"}, ["Conv1D"]),
        (
            (5, 3),
            lambda: layers.Conv1D(4, 2),
            {"method": "pca", "n_components": 2},
            ["Conv1D", "Dense"],
        ),
        ((3, 2, 2), layers.ReLU, {"axis": (1, 2, 3)}, ["ReLU", "EinsumDense"]),
        ((3, 2, 2), layers.ReLU, {"axis": (1, 2), "method": "pca"}, ["ReLU", *NOT_LAST]),
        ((9,), layers.ReLU, {"n_components": 2, "max_rank": 2, "invert": True}, ["ReLU", "Dense"]),
    ],
)
def test_a_fitted_whitening_layer_is_frozen_too(shape, before, arguments, expected, rng):
    start, layer = stack(shape, before()), Whitening(**arguments)
    x = data_for(start, rng)
    layer.adapt(keras.ops.convert_to_numpy(start(x)))
    model = stack(shape, *start.layers, layer)
    frozen = freeze(model)
    assert (kinds(frozen), frozen.output_shape) == (expected, model.output_shape)
    np.testing.assert_allclose(predict(frozen, x), predict(model, x), atol=1e-4)


def test_a_dense_layer_can_follow_a_frozen_map_with_channels_first(rng):
    model = stack((3, 4, 5), BatchWhitening(axis=1), layers.Flatten(), layers.Dense(2))
    x = data_for(scramble(model, rng), rng)
    np.testing.assert_allclose(predict(freeze(model), x), predict(model, x), atol=1e-4)


def test_a_whitening_layer_without_statistics_is_refused():
    with pytest.raises(RuntimeError, match="no statistics yet"):
        freeze(stack((3,), Whitening()))
