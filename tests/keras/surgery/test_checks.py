"""A copy that differs from its model is refused, by the first layer that differs."""

import contextlib
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers
from keras.layers import BatchNormalization

from bwkeras import convert, freeze
from bwkeras.layers import BatchWhitening
from tests.keras.surgery.backends import also_on, everywhere
from tests.support.harness import to_numpy
from tests.support.networks import data_for, kinds, predict, scramble, stack
from tests.support.oracle import assert_close

KEEP = {"recovery": "coloring", "verbose": False}
pytestmark = pytest.mark.filterwarnings("ignore:The frozen model has")


class Opaque(layers.Layer):
    """Its state is in an object that no copy can know about."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.options = contextlib.nullcontext(1.0)

    def call(self, x):
        return x * self.options.enter_result


@pytest.mark.parametrize("how", ["keeping", "plain", "freeze"])
@also_on("tensorflow")
def test_a_copy_that_differs_is_refused_by_its_first_layer(how, rng):
    norm = BatchWhitening if how == "freeze" else BatchNormalization
    # The difference never reaches the output, for these weights.
    inner = keras.Sequential([Opaque(name="culprit"), Opaque(name="later")])
    model = stack((6,), norm(), inner, layers.Dense(2, kernel_initializer="zeros"))
    for layer in inner.layers:
        layer.options = contextlib.nullcontext(1.01)
    copy = {
        "keeping": partial(convert, data=data_for(model, rng), **KEEP),
        "plain": convert,
        "freeze": freeze,
    }[how]
    with pytest.raises(
        ValueError, match=r"first differs at the layer 'culprit' \(Opaque\).*check=False"
    ):
        copy(model)
    assert copy(model, check=False).layers[1].layers[0].options.enter_result == 1


def test_what_cannot_be_checked_is_said(rng):
    class Picky(layers.Layer):
        def call(self, x):
            if keras.ops.is_tensor(x) and to_numpy(x).max() < 10:
                raise ValueError("not pixels")
            return x + rng.normal()

        def compute_output_shape(self, shape):
            return shape

    model = stack((6,), Picky(name="noisy"), BatchWhitening())
    with pytest.warns(UserWarning, match="was not checked, since it fails on a made-up batch"):
        freeze(model)
    with pytest.warns(UserWarning, match="copies of 'noisy' were not checked"):
        freeze(model, data=np.full((8, 6), 99.0))


@pytest.mark.filterwarnings(
    "ignore:A mask reaches", "ignore:Layer .* was passed an input with a mask"
)
class TestPadding:
    @pytest.mark.parametrize("tokens", [False, True])
    @also_on("tensorflow")
    def test_is_refused_if_a_later_layer_reads_it(self, rng, tokens):
        first = layers.Embedding(9, 3, mask_zero=True) if tokens else layers.Masking()
        model = stack(
            (4,) if tokens else (4, 3), first, BatchWhitening(), layers.Flatten(name="reader")
        )
        with pytest.raises(ValueError, match=r"differs at the layer 'reader'.* masked positions"):
            freeze(scramble(model, rng))

    @everywhere
    def test_is_found_in_any_row_of_the_batch(self, rng):
        model = scramble(
            stack((4, 3), layers.Masking(), BatchNormalization(), layers.Flatten()), rng
        )
        (x := data_for(model, rng, 32))[20, -1] = 0
        with pytest.raises(ValueError, match="masked positions"):
            convert(model, data=x, **KEEP)

    def test_does_not_matter_where_the_predictions_change_anyway(self, rng):
        model = stack((4, 3), layers.Masking(), BatchNormalization(), layers.Flatten(), Opaque())
        assert "BatchWhitening" in kinds(convert(scramble(model, rng)))

    @pytest.mark.parametrize("route", ["attention", "an operation"])
    def test_may_differ_on_its_way_to_a_layer_that_ignores_it(self, rng, route):
        tokens = keras.Input((5,), dtype="int32")
        h = BatchNormalization()(layers.Embedding(9, 4, mask_zero=True)(tokens))
        h = (
            layers.MultiHeadAttention(1, 4)(h, h)
            if route == "attention"
            else layers.Dense(4)(keras.ops.tanh(h))
        )
        y = layers.GlobalAveragePooling1D()(h, mask=keras.ops.not_equal(tokens, 0))
        model, x = scramble(keras.Model(tokens, y), rng), rng.integers(1, 9, (16, 5))
        x[::2, -2:] = 0
        assert_close(predict(freeze(convert(model, data=x, **KEEP)), x), predict(model, x), 1e-4)

    def test_a_mask_given_by_hand_is_passed_on(self, rng):
        inputs = [keras.Input((5, 4)), keras.Input((5,), dtype="bool")]
        h = BatchWhitening()(layers.Dense(4)(inputs[0]), mask=inputs[1])
        model = scramble(keras.Model(inputs, layers.GlobalAveragePooling1D()(h)), rng)
        x = [rng.normal(size=(4, 5, 4)).astype("float32"), np.tri(4, 5, dtype=bool)]
        assert_close(predict(freeze(model), x), predict(model, x), 1e-4)


@everywhere
def test_layers_that_are_rematerialized(rng):
    inputs = keras.Input((4,))
    with keras.RematScope(mode="full"):
        h = layers.Dense(4, "tanh")(inputs)
    model = scramble(keras.Model(inputs, BatchWhitening()(h)), rng)
    assert_close(predict(freeze(model), x := data_for(model, rng)), predict(model, x), 1e-4)
