"""Random Functional models: a keeping conversion and `freeze` predict the same, or name a layer.

`pytest -s --models 500` on this file tries more of them, and prints what was refused and why.
"""

import warnings
from collections import Counter

import keras
import numpy as np
import pytest
from keras import layers

from bwkeras import convert, freeze
from tests.keras.surgery.backends import everywhere
from tests.support.harness import BACKEND, to_numpy
from tests.support.networks import scramble

POLICIES = ["float32"] * 4 + ["mixed_bfloat16", "mixed_float16"]
TRAINING = [{}] * 27 + [{"training": False}] * 2 + [{"training": True}]


class Gate(layers.Layer):
    def build(self, shape):
        self.table = np.random.default_rng(len(self.name)).uniform(0.5, 2, shape[-1]).tolist()
        self.weight = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return x * self.weight * keras.ops.cast(keras.ops.array(self.table), x.dtype)


# Each takes the layer's dtype, and keeps the rank: (examples, steps, features).
STOCK = [
    lambda **d: layers.Dense(20, **d),
    lambda **d: layers.Dense(6, "tanh", use_bias=False, **d),
    lambda **d: layers.Dense(6, lambda h: h * keras.ops.sigmoid(h), **d),
    lambda **d: layers.Dense(8, lora_rank=2, **d),
    lambda **d: layers.Dense(8, dtype="int8_from_float32"),
    lambda **d: layers.EinsumDense("abc,cd->abd", (4, 7), bias_axes="d", **d),
    lambda **d: layers.Conv1D(6, 2, padding="causal", **d),
    lambda **d: layers.Conv1DTranspose(5, 1, **d),
    lambda **d: layers.SeparableConv1D(6, 3, padding="same", **d),
    lambda **d: layers.DepthwiseConv1D(1, depth_multiplier=2, **d),
    lambda **d: layers.GRU(5, return_sequences=True, **d),
    lambda **d: layers.SimpleRNN(5, return_sequences=True, stateful=True, **d),
    lambda **d: layers.Bidirectional(layers.LSTM(3, return_sequences=True, **d), **d),
    lambda **d: layers.TimeDistributed(layers.Dense(5, **d), **d),
    lambda **d: layers.LayerNormalization(**d),
    lambda **d: layers.GroupNormalization(1, **d),
    lambda **d: layers.Normalization(mean=1.0, variance=4.0, **d),
    lambda **d: layers.PReLU(shared_axes=[1], **d),
    lambda **d: layers.ReLU(**d),
    lambda **d: layers.Activation("linear", **d),
    lambda **d: layers.Rescaling(3.0, 1.0, **d),
    lambda **d: layers.Lambda(lambda h: 2 * h, **d),
    lambda **d: layers.AveragePooling1D(2, 1, "same", **d),
    lambda **d: layers.Dropout(0.3, **d),
    lambda **d: layers.GaussianNoise(0.2, **d),
    lambda **d: layers.SpatialDropout1D(0.3, **d),
    lambda **d: Gate(**d),
    lambda **d: keras.Sequential([layers.Dense(6, **d), layers.BatchNormalization(**d)]),
]


def random_model(rng):
    """A model, its dtype policy, and the documented reasons for which it may be refused."""

    def pick(options):
        return options[rng.integers(len(options))]

    dtype, h = pick(POLICIES), keras.Input((4, 3), batch_size=16)
    inputs, norms, hazards = h, 0, set()
    if rng.random() < 0.2:
        h, hazards = layers.Masking()(h), {"masked positions"}
    while norms < 2:
        before, layer = h, pick(STOCK)(dtype=pick([dtype] * 5 + ["float32"]))
        if rng.random() < 0.45:
            flags = {name: bool(rng.random() < 0.85) for name in ("center", "scale", "trainable")}
            layer, norms = (
                layers.BatchNormalization(pick([-1] * 7 + [1]), dtype=dtype, **flags),
                norms + 1,
            )
            if layer.axis == 1 and "masked positions" in hazards:
                hazards.add("hides single features")
        h = layer(h, **(arguments := pick(TRAINING)))
        if arguments.get("training"):
            hazards.add("training=True")
        if h.shape == before.shape and rng.random() < 0.3:
            h = pick([layer, lambda h: layers.Add(dtype=dtype)([h, before])])(h)  # noqa: B023
    h = pick([layers.GlobalAveragePooling1D, layers.Flatten, layers.Identity])(dtype="float32")(h)
    return scramble(keras.Model(inputs, h), rng), dtype, hazards


def outputs(model, x):
    """With padding zeroed, and leaving seeds and states as they are."""
    keras.utils.set_random_seed(0)  # On PyTorch, dropout draws from the global generator.
    with keras.StatelessScope():
        y = model(x, training=False)
    mask = getattr(y, "_keras_mask", None)
    return to_numpy(y).astype("float64") * (1 if mask is None else to_numpy(mask)[..., None])


def reason_in(message, names, hazards):
    """Why a copy was refused, having checked that a layer is named and the reason is true."""
    assert any(f"{name}'" in message for name in names[1:]), message
    reasons = [hazard for hazard in hazards if hazard in message]
    assert reasons, message
    return reasons[0]


def attempt(seed):
    """What became of one model, having checked the predictions of every copy that was made."""
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    model, dtype, hazards = random_model(rng)
    data, unseen = (rng.normal(size=(2, 16, 4, 3)) + 0.5).astype("float32")
    data[::2, -1] = unseen[::2, -1] = 0
    expected, names = outputs(model, unseen), [layer.name for layer in model._flatten_layers()]
    arguments = {"method": str(rng.choice(["itn", "zca", "cholesky"])), "group_size": 4}
    copies = {
        "convert": lambda old: convert(
            old, data=data, recovery="coloring", verbose=False, **arguments
        ),
        "freeze": freeze,
    }
    quantized = any(layer.quantization_mode for layer in model.layers)
    tolerance = {
        "float32": 2e-2 if quantized else 1e-3,
        "mixed_float16": 2e-2,
        "mixed_bfloat16": 0.1,
    }[dtype]
    for name, copy in copies.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                model = copy(model)
            except ValueError as error:
                return f"{name} refused: {reason_in(str(error), names, hazards)}"
        if any("train even in `predict`" in str(warning.message) for warning in caught):
            assert "training=True" in hazards, seed
            return "frozen at inference, with a warning"
        error = np.abs(outputs(model, unseen) - expected).max()
        # The mean of a standardized layer is zero, and then nothing but rounding.
        assert error <= tolerance * max(np.abs(expected).max(), 1e-3), (seed, name)
    return "the same"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@everywhere
def test_copies_predict_the_same_or_name_a_layer(request):
    # Eagerly, JAX takes seconds for a model. Each backend has seeds of its own.
    first, count = {"torch": (0, 30), "tensorflow": (1000, 4), "jax": (2000, 3)}[BACKEND]
    count, outcomes = request.config.getoption("models") or count, Counter()
    # `attempt` fails on a refusal that the model gives no cause for. The others do not count.
    for seed in range(first, first + 2 * count + 2):
        outcomes[attempt(seed)] += 1
        if outcomes["the same"] == count:
            break
    print(*outcomes.most_common(), sep="\n")
    assert outcomes["the same"] == count
