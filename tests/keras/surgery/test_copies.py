"""A copy predicts what its model does and shares nothing with it."""

import contextlib
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from keras.layers import BatchNormalization

from bwkeras import convert, diagnose, freeze, recalibrate
from bwkeras.layers import BatchWhitening, Uout
from tests.keras.surgery.backends import also_on, cases, everywhere
from tests.support.harness import BACKEND, OLD_KERAS, to_numpy
from tests.support.networks import data_for, kinds, predict, scramble, stack
from tests.support.oracle import assert_close

KEEP = {"recovery": "coloring", "verbose": False}
# Keras 3.12 takes a plain function only as the second.
REGULARIZER = "activity_regularizer" if OLD_KERAS else "kernel_regularizer"
pytestmark = pytest.mark.filterwarnings("ignore:The frozen model has")


def both_copies(model, x, tolerance=1e-4):
    """The keeping conversion and its frozen form, having checked their predictions."""
    new = convert(model, data=x, **KEEP)
    frozen = freeze(new)
    assert "BatchNormalization" not in kinds(new)
    assert not set(map(id, model.variables)) & set(map(id, [*new.variables, *frozen.variables]))
    expected = predict(model, x)
    for copy in (new, frozen):
        assert_close(predict(copy, x), expected, tolerance)
    return new, frozen


LORA = {
    "Dense": ((6,), partial(layers.Dense, 8)),
    "Embedding": ((3,), partial(layers.Embedding, 9, 4)),
    "EinsumDense": ((6,), partial(layers.EinsumDense, "ab,bc->ac", 8)),
    "Conv1D": ((4, 3), partial(layers.Conv1D, 8, 2)),
}


@pytest.mark.parametrize("name", cases(LORA, tensorflow=[0]))
@also_on("tensorflow")
def test_lora_keeps_both_factors(name, rng):
    shape, make = LORA[name]
    model = stack(shape, old := make(lora_rank=2), BatchNormalization())
    old.set_weights([rng.normal(size=weight.shape) for weight in old.weights])
    new, _ = both_copies(model, abs(data_for(model, rng)))
    np.testing.assert_equal(new.layers[0].get_weights(), old.get_weights())
    assert [w.trainable for w in new.layers[0].weights] == [w.trainable for w in old.weights]


class Attention(layers.MultiHeadAttention):
    def build(self, shape):
        super().build(shape, shape)

    def call(self, x):
        return super().call(x, x)

    def compute_output_shape(self, shape):
        return shape

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape, x.dtype)


@pytest.mark.parametrize("change", cases(["int8", "float8", "lora"], tensorflow=[0]))
@also_on("tensorflow")
def test_what_was_done_to_inner_layers_is_carried_over(change, rng):
    model = scramble(stack((3, 6), layers.Dense(8), Attention(2, 4), BatchNormalization()), rng)
    if change == "lora":
        model.layers[1].query_dense.enable_lora(2, b_initializer="normal")
    else:
        model.quantize(change)
    new, _ = both_copies(model, data_for(model, rng, 16), 1e-3)
    for ours, theirs in zip(new.layers[:2], model.layers, strict=False):
        assert sorted(w.dtype for w in ours.weights) == sorted(w.dtype for w in theirs.weights)


def scaled_by(factor):
    def activation(h):
        return factor * keras.ops.tanh(h)

    return activation


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dense(4, lambda h: h * h),
        lambda: layers.Dense(4, partial(keras.activations.relu, negative_slope=0.3)),
        lambda: layers.GRU(4, scaled_by(2), scaled_by(0.5)),
        lambda: layers.TimeDistributed(
            layers.Dense(4, lambda h: -h, **{REGULARIZER: lambda w: 0.0})
        ),
    ],
    ids=["lambda", "partial", "two closures of one name", "nested"],
)
def test_functions_without_a_usable_name(make, rng):
    model = scramble(stack((3, 5), layer := make(), BatchNormalization()), rng)
    before = dict(vars(layer))
    both_copies(model, data_for(model, rng, 16))
    assert all(vars(layer)[name] is value for name, value in before.items() if callable(value))


class Custom(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gain = 1.0

    def build(self, shape):
        self.table = np.random.default_rng().normal(size=shape[-1]).astype("float32")
        self._offset = keras.ops.convert_to_tensor(
            np.random.default_rng().normal(size=shape[-1]), "float32"
        )

    def call(self, x):
        return (
            keras.ops.multiply(x, self.gain * self.table) + self._offset + getattr(self, "late", 0)
        )


@everywhere
def test_attributes_and_constants_of_a_custom_layer(rng):
    model = stack((6,), custom := Custom(), BatchNormalization())
    custom.gain, custom.late, model.class_names = 3.0, 2.0, ["cat", "dog"]
    new, frozen = both_copies(model, data_for(model, rng))
    assert not np.shares_memory(new.layers[0].table, custom.table)
    assert new.class_names == frozen.class_names == ["cat", "dog"]


@also_on("tensorflow")
def test_a_variable_of_the_old_model_is_never_shared():
    class Holder(layers.Layer):
        def __init__(self, inner, **kwargs):
            super().__init__(**kwargs)
            self.inner = inner

        def build(self, shape):
            self.inner.build(shape)

        def call(self, x):
            return self.inner(x)

        def get_config(self):
            return {"inner": self.inner}

    model = stack((6,), Holder(layers.Dense(6)), BatchNormalization())
    assert not set(map(id, convert(model).variables)) & set(map(id, model.variables))
    dense = model.layers[0].inner
    with pytest.raises(
        ValueError, match=r"'tied' cannot be copied: .* a variable of the old model"
    ):
        convert(
            stack(
                (6,),
                dense,
                layers.Lambda(lambda x: x + dense.bias, name="tied"),
                BatchNormalization(),
            )
        )


@pytest.mark.parametrize("route", ["an operation", "a global"])
def test_nor_is_one_that_the_graph_reads_directly(route, monkeypatch):
    inputs, dense = keras.Input((6,)), layers.Dense(6)
    h = BatchNormalization()(dense(inputs))
    monkeypatch.setitem(globals(), "OUTSIDE", dense)
    tied = h + dense.bias if route == "an operation" else layers.Lambda(add_outside_bias)(h)
    with pytest.raises(ValueError, match="a variable of the old model"):
        convert(keras.Model(inputs, tied))


OUTSIDE = None


def add_outside_bias(x):
    return x + OUTSIDE.bias


def test_a_function_may_use_another_model(rng, monkeypatch):
    (other := layers.Dense(6, bias_initializer="ones")).build((None, 6))
    monkeypatch.setitem(globals(), "OUTSIDE", other)
    model = stack((6,), layers.Lambda(add_outside_bias), BatchNormalization())
    both_copies(model, data_for(model, rng))


class Heads(layers.Layer):
    """It has a dict in its config, a seed, and the tensor of its last call."""

    def __init__(self, gains, **kwargs):
        super().__init__(**kwargs)
        self.gains, self.dropout = gains, layers.Dropout(0.1)

    def call(self, x):
        self.last = keras.ops.concatenate(
            [keras.ops.multiply(x, gain) for gain in self.gains.values()], -1
        )
        return self.dropout(self.last)


@everywhere
def test_a_custom_layer_after_use(rng):
    model = stack((3,), Heads({"z": 1.0, "a": 3.0}), BatchNormalization())
    model.predict_on_batch(x := data_for(model, rng))
    convert(model)
    both_copies(model, x)


def test_seeds_that_stay_shared_are_named(rng):
    model = stack((3,), Heads({"a": np.full(3, 3, "float32")}, name="odd"), BatchNormalization())
    with pytest.warns(UserWarning, match="'odd' cannot be made again .* its random seeds"):
        new = convert(model, data=(x := data_for(model, rng)), **KEEP)
    assert_close(predict(new, x), predict(model, x), 1e-4)


def test_dropout_that_was_turned_off(rng):
    model = stack((3,), dropout := layers.Dropout(0.3), BatchNormalization())
    dropout.rate = 0.0
    assert both_copies(model, data_for(model, rng))[0].layers[0].rate == 0


def test_what_a_copy_lacks_is_named():
    class Served(keras.Model):
        def predict_step(self, data):
            return 2 * super().predict_step(data)

    inputs = keras.Input((6,))
    with pytest.warns(UserWarning, match="without the methods that the class adds: 'predict_step'"):
        freeze(Served(inputs, BatchWhitening()(inputs)))
    model = stack((6,), BatchNormalization(**{"renorm": True} if HAS_RENORM else {}))
    with pytest.warns(UserWarning, match="no `renorm`") if HAS_RENORM else contextlib.nullcontext():
        convert(model)
    model = keras.Model(inputs, BatchNormalization()(inputs))
    model._tracker.unlock()
    model.temperature = model.add_weight((), name="temperature")
    with pytest.warns(UserWarning, match=r"lacks '.*temperature'"):
        convert(model)


HAS_RENORM = "renorm" in BatchNormalization().get_config()


@pytest.mark.parametrize(
    "make",
    cases(
        [layers.LSTM, lambda *a, **k: layers.Bidirectional(layers.GRU(*a, **k))],
        tensorflow=[0],
        jax=[0],
    ),
)
@everywhere
def test_a_stateful_rnn_goes_on_where_it_was(make, rng):
    model = scramble(stack((3, 2), make(4, stateful=True), BatchNormalization(), batch_size=8), rng)
    x = data_for(model, rng, 24)
    model(x[:8])
    new = convert(model, data=x, **KEEP)
    copies = [new, freeze(new)]
    for batch in np.split(x, 3):
        expected = predict(model, batch)
        for copy in copies:
            assert_close(predict(copy, batch), expected, 1e-4)


def inference_overrides_a_calls_flag():
    """Whether a model's `training=False` beats a layer's `training=True`, as in Keras 3.12."""
    inputs = keras.Input((64,))
    model = keras.Model(inputs, layers.Dropout(0.5, seed=0)(inputs, training=True))
    return predict(model, np.ones((1, 64), "float32")).all()


def test_a_norm_that_always_trains_keeps_its_predictions(rng):
    inputs = keras.Input((6,))
    h = layers.Dense(6)(BatchNormalization()(inputs))
    model = scramble(keras.Model(inputs, BatchNormalization(name="always")(h, training=True)), rng)
    x = data_for(model, rng)
    last = "itn-cor" if inference_overrides_a_calls_flag() else "bn"
    warns = pytest.warns(UserWarning, match="`training=True` reaches 'always' .* method='bn'")
    with warns if last == "bn" else contextlib.nullcontext():
        new = convert(model, data=x, epsilon=0.5, **KEEP)
    methods = [layer.method for layer in new.layers if isinstance(layer, BatchWhitening)]
    assert methods == ["itn-cor", last]
    assert_close(predict(new, 2 * x), predict(model, 2 * x), 1e-4)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", [BatchWhitening, Uout])
def test_our_layers_cannot_be_frozen_if_they_always_train(kind, nested):
    inputs, layer = keras.Input((6,)), kind(name="always")
    model = keras.Model(
        inputs, (keras.Sequential([layer]) if nested else layer)(inputs, training=True)
    )
    with pytest.raises(ValueError, match=r"always' is called with `training=True`"):
        freeze(model, check=False)


@pytest.mark.filterwarnings("ignore:Keras hands an earlier layer's `training=True`")
@pytest.mark.filterwarnings("error:.* not checked")
@pytest.mark.parametrize("seed", cases([None, 3], tensorflow=[0]))
@pytest.mark.parametrize("arguments", [{}, {"training": False}], ids=str)
@also_on("tensorflow")
def test_monte_carlo_dropout_stays(arguments, seed, rng):
    inputs = keras.Input((6,))
    h = layers.Dropout(0.5, seed=seed)(layers.Dense(8)(inputs), training=True)
    model = scramble(
        keras.Model(inputs, BatchWhitening(trainable=bool(arguments))(h, **arguments)), rng
    )
    frozen, x = freeze(model), data_for(model, rng)

    flag = {} if inference_overrides_a_calls_flag() else {"training": False}

    def draws(each):
        keras.utils.set_random_seed(0)
        return [to_numpy(each(x, **flag)) for _ in range(2)]

    ours = draws(frozen)
    assert not np.allclose(*ours)
    assert_close(ours, draws(model), 1e-4)  # The seeds are copied too.


def native_layer():
    """A layer that counts its calls outside Keras's variables, and a way to read that."""
    if BACKEND == "torch":
        import torch

        module = torch.nn.BatchNorm1d(6)
        return layers.TorchModuleWrapper(module, output_shape=(None, 6)), lambda: [
            module.training,
            *map(to_numpy, map(torch.clone, module.buffers())),
        ]

    class Counting(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.calls = keras.Variable(0.0, trainable=False)
            if BACKEND == "tensorflow":
                self.calls = type(self.calls.value)(0.0)

        def call(self, x):
            self.calls.assign_add(1.0)
            return x

        def compute_output_shape(self, shape):
            return shape

    return (layer := Counting()), lambda: layer.calls.numpy()


@everywhere
def test_state_outside_keras_is_left_unchanged(rng):
    layer, state = native_layer()
    model = stack((6,), layer, BatchNormalization())
    x, before = data_for(model, rng), state()
    diagnose(model, x, batch_size=32, num_batches=4)
    recalibrate(model, x, verbose=False)
    new = convert(model, data=x, **KEEP)
    new(x, training=True)
    np.testing.assert_equal(state(), before)
