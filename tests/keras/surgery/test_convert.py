import keras
import numpy as np
import pytest
from keras import layers
from keras.layers import BatchNormalization

from bwkeras import convert
from bwkeras.layers import BatchWhitening
from tests.keras.surgery.backends import also_on, cases, everywhere
from tests.support import networks, oracle
from tests.support.networks import assert_same_weights, data_for, kinds, predict, scramble

KEEP = {"recovery": "group_coloring", "group_size": 4, "verbose": False}


def stack(*parts):
    return keras.Sequential([keras.Input((5,)), *parts])


@pytest.mark.parametrize("shape", cases(networks.SHAPES, tensorflow=[0, 2], jax=[1]))
@everywhere
def test_coloring_keeps_the_predictions_of_every_shape_of_model(shape, rng, tmp_path):
    model = scramble(shape(BatchNormalization), rng)
    before, unseen = model.get_weights(), data_for(model, rng)
    new = convert(model, data=data_for(model, rng), **KEEP)
    assert kinds(new) == [k.replace("BatchNormalization", "BatchWhitening") for k in kinds(model)]
    assert type(new) is type(model)
    np.testing.assert_allclose(predict(new, unseen), predict(model, unseen), atol=1e-4)
    assert_same_weights(model.get_weights(), before)
    assert not set(map(id, new.weights)) & set(map(id, model.weights))

    new.save(tmp_path / "new.keras")
    loaded = keras.models.load_model(tmp_path / "new.keras")
    np.testing.assert_allclose(predict(loaded, unseen), predict(model, unseen), atol=1e-4)


@pytest.mark.parametrize(("method", "estimate"), [("itn", "covariance"), ("pca", "whitening")])
@also_on("tensorflow")
def test_a_coloring_keeps_the_predictions_and_learns_the_data(method, estimate, rng):
    model = scramble(stack(BatchNormalization(center=False, scale=False)), rng)
    x = (rng.normal(size=(300, 5)) @ rng.normal(size=(5, 5)) + 3).astype("float32")
    new = convert(model, data=x, method=method, estimate=estimate, **{**KEEP, "group_size": 5})
    np.testing.assert_allclose(predict(new, x), predict(model, x), atol=2e-4)
    # The statistics are those of the data, so training on all of it starts from the same output.
    trained = keras.ops.convert_to_numpy(new(x, training=True)).ravel()
    np.testing.assert_allclose(trained, predict(model, x), atol=2e-3)


@pytest.mark.parametrize("told", [{"recovery": "scale_shift"}, {"scale": False}])
def test_data_without_coloring_gives_a_model_that_whitens(told, rng):
    model = stack(BatchNormalization(), layers.Dense(3, "tanh"), BatchNormalization())
    x = (rng.normal(size=(200, 5)) @ rng.normal(size=(5, 5)) + 3).astype("float32")
    y = predict(convert(model, data=x, method="zca", epsilon=1e-6, **told), x).reshape(200, 3)
    np.testing.assert_allclose(oracle.covariance_of(y), np.eye(3), atol=1e-3)


def test_data_alone_keeps_the_predictions_through_a_group_coloring(rng):
    model = scramble(stack(BatchNormalization()), rng)
    new = convert(model, data=(x := data_for(model, rng)), group_size=2, verbose=False)
    assert tuple(new.layers[0].gamma.shape) == (3, 2, 2)
    np.testing.assert_allclose(predict(new, 2 * x), predict(model, 2 * x), atol=1e-4)


@pytest.mark.parametrize("recovery", ["scale_shift", "group_coloring", "coloring"])
def test_without_data_zca_starts_as_the_old_standardization(recovery, rng):
    model = scramble(networks.sequential(BatchNormalization), rng)
    new, x = convert(model, method="zca", group_size=4, recovery=recovery), data_for(model, rng)
    np.testing.assert_allclose(predict(new, x), predict(model, x), atol=1e-4)


def test_settings_are_carried_over_unless_given(rng):
    own = {"epsilon": 0.02, "center": False, "name": "n", "trainable": False}
    old = BatchNormalization(1, gamma_regularizer="l2", dtype="mixed_float16", **own)
    model = scramble(stack(old), rng)
    layer = convert(model, "n").get_layer("n")
    assert {key: getattr(layer, key) for key in own} == own
    assert (layer.axis, layer.compute_dtype) == (1, "float16")
    assert isinstance(layer.gamma_regularizer, keras.regularizers.L2)
    assert not layer.trainable_weights
    np.testing.assert_array_equal(layer.gamma.numpy(), old.gamma.numpy())
    layer = convert(model, "n", momentum=0.5, center=True, trainable=True).get_layer("n")
    assert (layer.momentum, len(layer.trainable_weights)) == (0.5, 2)


def test_trainable_flags_survive_at_every_level():
    base = keras.Sequential([layers.Dense(4, name="a"), BatchNormalization(), layers.Dense(4)])
    model = stack(base, layers.Dense(2), BatchNormalization())
    base.trainable = False
    base.get_layer("a").trainable = True
    model.layers[1].bias.trainable = model.layers[2].beta.trainable = False
    new = convert(model, lambda _: True)
    kept = [w for w in new.weights if w.name != "moving_steering"]
    assert [w.trainable for w in kept] == [w.trainable for w in model.weights]
    assert [x.trainable for x in new.layers] == [False, True, True]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (["outer"], [False, True]),
        ("inner", [True, False]),
        (["block/inner", "outer"], [True, True]),
        (lambda layer: layer.momentum < 0.9, [True, False]),
    ],
)
def test_layers_are_chosen_by_name_path_or_predicate(choice, expected):
    block = keras.Sequential([BatchNormalization(momentum=0.5, name="inner")], name="block")
    new = convert(stack(block, BatchNormalization(name="outer")), choice)
    assert [kind == "BatchWhitening" for kind in kinds(new)] == expected


@everywhere
def test_training_the_copy_leaves_the_original_alone(rng):
    model = scramble(networks.siamese(BatchNormalization), rng)
    x, before = data_for(model, rng), model.get_weights()
    new = convert(model, data=x, **KEEP)
    assert sum(isinstance(layer, BatchWhitening) for layer in new.layers) == 1
    new.compile(keras.optimizers.SGD(0.1), "mse")
    losses = new.fit(x, np.zeros((96, 6)), batch_size=96, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert_same_weights(model.get_weights(), before)


@also_on("tensorflow")
def test_awkward_neighbours_are_copied_whole(rng):
    def squash(x):
        return x / (1 + keras.ops.abs(x))

    class Shift(layers.Layer):
        def __init__(self, amount):
            super().__init__()
            self.amount = amount

        def call(self, x):
            return x + self.amount["value"]()

    scaling, lookup = layers.Normalization(), layers.Dense(5, squash, lora_rank=2)
    scaling.adapt(10 * rng.normal(size=(50, 5)) + 4)
    parts = [layers.Lambda(lambda x: keras.ops.sin(x)), Shift({"value": lambda: 2.0})]
    model = stack(scaling, lookup, *parts, networks.Block(), BatchNormalization(name="last"))
    lookup.lora_kernel_b.assign(rng.normal(size=(2, 5)))
    x = data_for(model, rng)
    new = convert(model, ["last"], data=x, **KEEP)
    np.testing.assert_allclose(predict(new, x), predict(model, x), atol=1e-4)


def test_a_class_that_adds_methods_is_kept_and_one_with_a_constructor_is_reported():
    class Trainer(keras.Model):
        def describe(self):
            return "kept"

    class Fixed(keras.Sequential):
        def __init__(self):
            super().__init__([keras.Input((5,)), BatchNormalization()])

    inputs = keras.Input((5,))
    assert convert(Trainer(inputs, BatchNormalization()(inputs))).describe() == "kept"
    with pytest.warns(UserWarning, match="Fixed has a constructor of its own"):
        assert type(convert(Fixed())) is keras.Sequential


@also_on("tensorflow")
def test_padding_is_left_out_of_the_statistics_and_reported(rng):
    model = keras.Sequential([keras.Input((6, 3)), layers.Masking(), BatchNormalization()])
    x = data_for(model, rng)
    x[:, 4:] = 0
    with pytest.warns(UserWarning, match="A mask reaches"):
        new = convert(model, data=x, **KEEP)
    np.testing.assert_allclose(new.layers[1].moving_mean.numpy(), x[:, :4].mean((0, 1)), atol=1e-5)


def built(model):
    model(np.zeros((2, 5), "float32"))
    return model


def tied():
    first, second = networks.Block(name="first"), networks.Block(name="second")
    second.dense = first.dense
    return stack(layers.Dense(4), first, second, BatchNormalization(name="n"))


class Doubling(BatchNormalization):
    def call(self, x):
        return 2 * super().call(x)


def plain():
    return stack(layers.Dense(4, name="dense"), BatchNormalization(name="norm"))


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: stack(layers.Dense(2)), {}, "has no BatchNormalization"),
        (lambda: keras.Sequential([BatchNormalization()]), {}, "is not built"),
        (plain, {"layers": ["nrom"]}, "'nrom', which the model lacks. The nearest are 'norm'"),
        (plain, {"layers": ["dense"]}, "'dense', which is a Dense"),
        (plain, {"method": "svd"}, "method='svd'"),
        (plain, {"name": "x"}, "the name of the old"),
        (
            plain,
            {"data": np.ones((9, 5)), "scale": False, **KEEP},
            "only with `center` and `scale`",
        ),
        (plain, {"data": np.full((9, 5), np.nan)}, "input of 'norm' holds NaN"),
        (
            lambda: stack(networks.Block(name="b")),
            {},
            r"'hidden' is inside '.*/b' \(Block\).*Leave",
        ),
        (lambda: built(networks.Subclassed(BatchNormalization)), {}, "'hidden' is inside 'custom'"),
        (
            lambda: stack(Doubling(name="twice")),
            {},
            r"'twice' \(Doubling\) has a `call` of its own",
        ),
        (tied, {"layers": "n"}, "'first' and 'second' share the weight"),
    ],
)
def test_what_cannot_be_converted_is_named(make, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert(make(), **arguments)


def test_a_layer_whose_shrinkage_was_fixed_is_rebuilt_from_its_config(rng):
    model = scramble(stack(BatchNormalization()), rng)
    new = convert(model, data=(x := data_for(model, rng)), momentum=0.9, verbose=False)
    (clone := keras.models.clone_model(new)).set_weights(new.get_weights())
    np.testing.assert_allclose(predict(clone, x), predict(model, x), atol=1e-4)
