"""The layer as a Keras citizen: arguments, configuration, saving and training."""

import warnings

import keras
import numpy as np
import pytest

from bwkeras.layers import BatchWhitening, Whitening
from tests.support import oracle
from tests.support.harness import BACKEND, to_numpy
from tests.support.oracle import DEFAULT, ESTIMATES, assert_close


def classifier(**arguments):
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((None, None, 2)),
        keras.layers.Conv2D(6, 2),
        BatchWhitening(group_size=4, **arguments),
        keras.layers.ReLU(),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(1),
    ]
    return keras.Sequential(layers)


def images(rng, count=64):
    x = rng.normal(size=(count, 3, 3, 2)).astype("float32")
    return x, x[..., :1].mean(axis=(1, 2))


def test_config_keeps_every_argument():
    arguments = {
        "axis": 1,
        "momentum": 0.5,
        "epsilon": 1e-4,
        "center": False,
        "scale": False,
        "method": "cholesky",
        "group_size": None,
        "iterations": 7,
        "estimate": "whitening",
        "recovery": "coloring",
        "synchronized": True,
        "name": "white",
        "trainable": False,
    }
    objects = {
        "beta_initializer": keras.initializers.Constant(2.0),
        "gamma_initializer": keras.initializers.Constant(3.0),
        "beta_regularizer": keras.regularizers.L1(0.5),
        "gamma_regularizer": keras.regularizers.L2(0.25),
        "beta_constraint": keras.constraints.MaxNorm(4),
        "gamma_constraint": keras.constraints.MaxNorm(5),
    }
    layer = BatchWhitening(**arguments, **objects, dtype="mixed_float16")
    copy = keras.layers.deserialize(keras.layers.serialize(layer))
    assert {name: getattr(copy, name) for name in arguments} == arguments
    assert copy.dtype_policy.name == "mixed_float16"
    for name, original in objects.items():
        assert getattr(copy, name).get_config() == original.get_config()


def test_initializers_regularizers_and_constraints_reach_the_weights():
    layer = BatchWhitening(
        beta_initializer=keras.initializers.Constant(2.0),
        gamma_initializer=keras.initializers.Constant(3.0),
        beta_regularizer=keras.regularizers.L1(1.0),
        gamma_regularizer=keras.regularizers.L2(1.0),
        beta_constraint="non_neg",
        gamma_constraint="unit_norm",
        recovery="coloring",
    )
    layer.build((None, 2))
    np.testing.assert_array_equal(layer.gamma.numpy(), [[3, 0], [0, 3]])
    assert sorted(float(to_numpy(loss)) for loss in layer.losses) == [4, 18]
    assert isinstance(layer.beta.constraint, keras.constraints.NonNeg)
    assert isinstance(layer.gamma.constraint, keras.constraints.UnitNorm)


@pytest.mark.parametrize("initializer", ["ones", "identity", "orthogonal"])
def test_coloring_starts_orthogonal(initializer):
    layer = BatchWhitening(recovery="coloring", group_size=2, gamma_initializer=initializer)
    layer.build((None, 5))
    gamma = layer.gamma.numpy()
    assert_close(gamma @ gamma.T, np.eye(5), 1e-5)
    assert np.array_equal(gamma, np.eye(5)) == (initializer != "orthogonal")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("method", "svd"),
        ("group_size", 0),
        ("iterations", 0),
        ("momentum", 1.5),
        ("epsilon", -1.0),
        ("estimate", "G"),
        ("recovery", "affine"),
        ("axis", 2),
        ("axis", 0),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .+ Received: {name}={value!r}"):
        BatchWhitening(**{name: value})(keras.Input((4,)))


def test_bad_inputs_are_named():
    layer = BatchWhitening()
    layer.build((None, 4))
    with pytest.raises(ValueError, match=r"axis -1 .*4.*\(9, 5\)"):
        layer(np.ones((9, 5), "float32"))
    with pytest.raises(ValueError, match=r"`inputs.dtype` must be a real type.*complex64"):
        layer(np.ones((9, 4), "complex64"))


@pytest.mark.parametrize(
    ("arguments", "features", "message"),
    [
        ({"group_size": None}, 16_385, "`group_size` must be at most 16383"),
        ({"group_size": None}, 10**7, "`group_size` must be at most 26 "),
        ({"group_size": 4096}, 10**6, "`group_size` must be at most 268 "),
        ({"recovery": "coloring"}, 10**5, "`recovery` must be 'scale_shift'"),
    ],
)
def test_oversized_matrices_are_refused_before_allocation(arguments, features, message):
    layer = BatchWhitening(**arguments)
    with pytest.raises(ValueError, match=message):
        layer.build((None, features))
    assert layer.weights == []


@pytest.mark.parametrize(
    ("rows", "settings", "count"),
    [
        (8, {"method": "zca", "group_size": 8}, 1),
        (9, {"method": "zca", "group_size": 8}, 0),
        (1, {"method": "bn"}, 0),
        (2, {}, 0),
        (16, {"shrinkage": 0}, 1),
        (32, {"shrinkage": 0}, 0),
        (32, {"shrinkage": 0, "iterations": 8}, 1),
    ],
    ids=str,
)
def test_few_rows_warn_once(rng, rows, settings, count):
    layer = BatchWhitening(**settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for training in (False, True, True):
            layer(rng.normal(size=(rows, 64)).astype("float32"), training=training)
    assert sum("smaller `group_size`" in str(warning.message) for warning in caught) == count


# `test_values` has every method in every mode. This adds Keras's loop around them.
FITS = [(DEFAULT, False), ("zca", BACKEND != "torch")]


@pytest.mark.parametrize(("method", "xla"), FITS)
def test_fit_learns(rng, method, xla):
    x, y = images(rng, 80)
    model = classifier(method=method, iterations=3)
    model.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=xla)
    model.optimizer.build(model.trainable_weights)  # or TensorFlow traces the step twice
    losses = model.fit(x, y, batch_size=40, epochs=6, verbose=0).history["loss"]
    assert losses[-1] < 0.5 * losses[0]
    assert np.isfinite(model.evaluate(x, y, verbose=0))


@pytest.mark.parametrize(
    ("method", "estimate", "recovery"),
    [(DEFAULT, "covariance", "coloring"), ("zca", "whitening", "scale_shift")]
    + [("bn", "covariance", "scale_shift"), ("pca", "whitening", "coloring")]
    * (BACKEND == "torch"),
)
def test_round_trips(rng, tmp_path, method, estimate, recovery):
    x, _ = images(rng)
    arguments = {"method": method, "estimate": estimate, "recovery": recovery}
    model = classifier(**arguments)
    untrained = to_numpy(model(x))
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + 0.1 * rng.normal(size=weight.shape))
    model(3 * x + 1, training=True)
    expected = to_numpy(model(x))
    assert not np.allclose(expected, untrained)

    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    fresh = classifier(**arguments)
    fresh.load_weights(tmp_path / "model.weights.h5")
    for restored in (keras.models.load_model(tmp_path / "model.keras"), fresh):
        np.testing.assert_array_equal(to_numpy(restored(x)), expected)


def test_resumed_training_equals_uninterrupted_training(rng, tmp_path):
    x, y = images(rng)
    model = classifier(method="zca", recovery="coloring")
    model.compile("adam", "mse")
    model.fit(x, y, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    for each in (model, resumed):
        each.fit(x, y, epochs=2, shuffle=False, verbose=0)
    for ours, theirs in zip(resumed.get_weights(), model.get_weights(), strict=True):
        assert_close(ours, theirs, 1e-6)


def test_changing_momentum_takes_effect(rng):
    x = oracle.correlated(rng, (20, 3)).astype("float32")
    layer = BatchWhitening()
    layer.momentum = 0.0
    layer(x, training=True)
    assert_close(layer.moving_mean.numpy(), x.mean(0), 1e-6)


def test_the_warning_of_few_rows_names_the_layer():
    with pytest.warns(UserWarning, match=r"A batch of 3 samples .*Layer 'narrow'"):
        BatchWhitening(shrinkage=0, name="narrow")(np.eye(3, 4, dtype="float32"), training=True)


@pytest.mark.parametrize("estimate", ESTIMATES)
def test_the_config_of_batch_normalization_loads(rng, estimate):
    starts = {
        "moving_mean_initializer": "ones",
        "moving_variance_initializer": keras.initializers.Constant(4.0),
    }
    theirs = keras.layers.BatchNormalization(momentum=0.7, epsilon=0, **starts)
    ours = BatchWhitening.from_config(
        theirs.get_config() | {"method": "zca", "group_size": 2, "estimate": estimate}
    )
    x = rng.normal(size=(4, 5)).astype("float32")
    for layer in (theirs, ours, BatchWhitening.from_config(ours.get_config())):
        assert_close(to_numpy(layer(x)), (x - 1) / 2, 1e-5)
    assert ours.momentum == 0.7
    np.testing.assert_array_equal(ours.get_weights()[-1][-1, 1], [0, 1])  # the padding
    with pytest.raises(TypeError, match="`renorm` must be False"):
        BatchWhitening.from_config(theirs.get_config() | {"renorm": True})


def whitening_layer(invert):
    (layer := Whitening(invert=invert)).adapt(np.eye(9, 4))
    return layer


@pytest.mark.parametrize("suffix", ["weights.h5", "keras"])
@pytest.mark.parametrize(
    ("make", "values", "message"),
    [
        (lambda e: BatchWhitening(estimate=e), ESTIMATES[::-1], "layer with `estimate='whitening"),
        (lambda e: BatchWhitening(estimate=e), ESTIMATES, "layer with `estimate='covariance"),
        (whitening_layer, (True, False), "layer with `invert=True"),
    ],
)
def test_weights_that_mean_something_else_are_refused(tmp_path, make, values, message, suffix):
    saved, other = (keras.Sequential([keras.Input((4,)), make(value)]) for value in values)
    saved.set_weights([weight + 1 for weight in saved.get_weights()])
    (saved.save if suffix == "keras" else saved.save_weights)(path := tmp_path / f"model.{suffix}")
    before = other.get_weights()
    with pytest.raises(ValueError, match=message):
        other.load_weights(path)
    np.testing.assert_equal(other.get_weights(), before)


def test_a_short_last_batch_does_not_wreck_the_average_of_g(rng):
    x = rng.normal(size=(1281, 16)).astype("float32")
    model = keras.Sequential(
        [keras.Input((16,)), BatchWhitening(method="zca", estimate="whitening")]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=BACKEND == "tensorflow")
    with pytest.warns(UserWarning, match="A batch of 1 samples"):
        model.fit(x, x, batch_size=128, shuffle=False, verbose=0)
    assert 1 < to_numpy(model(x)).var(0).mean() < 1.2


def test_moving_variance_reads_as_a_batch_norms(rng):
    x = oracle.correlated(rng, (40, 6)).astype("float32")
    (layer := BatchWhitening(momentum=0, group_size=4))(x, training=True)
    assert_close(to_numpy(layer.moving_variance), x.var(0), 1e-5)
    with pytest.raises(AttributeError):
        layer.moving_variance = np.ones(6)
    (of_whitening := BatchWhitening(estimate="whitening")).build(x.shape)
    assert not hasattr(of_whitening, "moving_variance")
