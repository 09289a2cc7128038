"""`convert` leaves alone what it would damage."""

import keras
import numpy as np
import pytest
from keras.layers import BatchNormalization, Dense, Dropout

from bwkeras import convert
from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import to_numpy
from tests.support.oracle import assert_close


def converted(model):
    inner = [converted(each) for each in model.layers if isinstance(each, keras.Model)]
    return {each.name for each in model.layers if isinstance(each, BatchWhitening)}.union(*inner)


def test_a_frozen_backbone_keeps_its_features(rng):
    x = oracle.correlated(rng, (200, 6)).astype("float32")
    backbone = keras.Sequential([Dense(6), BatchNormalization(name="frozen")], name="backbone")
    model = keras.Sequential([keras.Input((6,)), backbone, BatchNormalization(name="head")])
    backbone.trainable = False
    with pytest.warns(UserWarning, match="'backbone/frozen' stay batch norms: they are frozen"):
        new = convert(model, data=x, recovery="scale_shift", verbose=False)
    assert converted(new) == {"head"}
    assert_close(to_numpy(new.layers[0](x)), to_numpy(backbone(x)), 1e-6)

    assert converted(convert(model, ["frozen"])) == {"frozen"}
    same = convert(model, data=x, recovery="coloring", verbose=False)
    assert converted(same) == {"frozen", "head"}
    assert_close(to_numpy(same(x)), to_numpy(model(x)), 1e-4)


def test_a_norm_after_dropout_stays():
    start = keras.Input((4, 6))
    dropped, layers = Dropout(0.5)(start), keras.layers
    first = keras.Input((4, 6))
    inputs = {
        "direct": dropped,
        "reshaped": layers.Flatten()(layers.ReLU()(dropped)),
        "joined": layers.Concatenate()([start, 2 * dropped]),
        "out_of_a_block": keras.Sequential([Dense(6), layers.GaussianDropout(0.2)])(start),
        "spatial": layers.SpatialDropout1D(0.1)(start),
        "beside": start,
        "after_a_dense_layer": Dense(6)(dropped),
        "after_weights": layers.Conv1D(6, 1)(dropped),
        "rate_zero": Dropout(0.0)(start),
    }
    outputs = [BatchNormalization(name=name)(x) for name, x in inputs.items()]
    block = keras.Model(first, BatchNormalization(name="in_a_block")(first))
    model = keras.Model(start, [*outputs, block(dropped)])
    with pytest.warns(UserWarning, match="'direct'.* they come after dropout"):
        assert converted(convert(model)) == {"beside", "after_weights", "rate_zero"}
    assert converted(convert(model, ["direct"])) == {"direct"}


def test_with_nothing_left_the_copy_is_the_same():
    model = keras.Sequential([keras.Input((4,)), Dense(4), Dropout(0.5), BatchNormalization()])
    x = np.ones((3, 4), "float32")
    with pytest.warns(UserWarning, match="after dropout"):
        new = convert(model, data=x, verbose=False)
    assert_close(to_numpy(new(x)), to_numpy(model(x)), 1e-6)


@pytest.mark.parametrize("to", ["batch", "switchable"])
def test_the_momentum_is_the_default_unless_it_froze_the_statistics(to):
    norms = [BatchNormalization(momentum=0.999), BatchNormalization(momentum=1)]
    model = keras.Sequential([keras.Input((40, 4)), *norms])
    new = convert(model, to=to)
    assert [(each.momentum, each.method) for each in new.layers] == [
        ("auto", "itn-cor"),
        (1, "itn-cor"),
    ]
    assert convert(model, to=to, momentum=0.99).layers[0].momentum == 0.99
