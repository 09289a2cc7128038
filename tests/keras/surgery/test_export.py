"""Each exported file is loaded and run, since a converter can write a broken one without a word."""

import importlib.util

import keras
import numpy as np
import pytest
from keras import layers

from bwkeras import freeze
from bwkeras.layers import (
    BatchWhitening,
    GroupWhitening,
    InstanceWhitening,
    SwitchableWhitening,
    Uout,
)
from tests.keras.surgery.backends import everywhere
from tests.support.networks import data_for, predict, scramble


def run_saved_model(path, x):
    import tensorflow as tf

    loaded = tf.saved_model.load(path)
    return loaded.serve(x).numpy()


def run_onnx(path, x):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def run_litert(path, x):
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(path).get_signature_runner()
    (y,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    return y


BACKEND = keras.backend.backend()
FILES = {
    "tf_saved_model": ("model", run_saved_model),
    "onnx": ("model.onnx", run_onnx),
    "litert": ("model.tflite", run_litert),
}
LITERT = (
    ["litert"] if importlib.util.find_spec("keras.src.export.litert") else []
)  # from Keras 3.13
FORMATS = {
    "tensorflow": ["tf_saved_model", "onnx", *LITERT],
    "jax": ["tf_saved_model"],
    "torch": ["onnx"],
}[BACKEND]


def every_method():
    return [
        keras.Input((6, 6, 3)),
        layers.Conv2D(10, 3),
        Uout(),
        BatchWhitening(group_size=4),
        layers.Activation("tanh"),
        BatchWhitening(method="zca", group_size=4, recovery="coloring"),
        BatchWhitening(axis=1, method="cholesky"),
        BatchWhitening(method="zca", estimate="whitening"),
        BatchWhitening(method="bn"),
        # Frozen, this is a block-diagonal product with a smaller last group.
        layers.Dense(40, "tanh"),
        BatchWhitening(group_size=16),
        # Too large for the converters to work out G by themselves.
        layers.Dense(512),
        BatchWhitening(method="pca"),
    ]


def the_family():
    family = [InstanceWhitening(group_size=4), GroupWhitening(5), SwitchableWhitening(group_size=4)]
    return [keras.Input((6, 6, 10)), *family]


@pytest.mark.parametrize(
    ("stack", "frozen"),
    [(every_method, False), (every_method, True), (the_family, False)],
    ids=["trained", "frozen", "family"],
)
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.slow
@everywhere
def test_the_exported_file_gives_the_predictions(kind, stack, frozen, rng, tmp_path):
    model = scramble(keras.Sequential(stack()), rng)
    x, (name, run) = data_for(model, rng, 5), FILES[kind]
    expected = predict(model, x)
    exported = freeze(model) if frozen else model
    exported(x)  # Keras exports only a model that has been called.
    # On PyTorch, Keras 3.12 would fix the batch size at 1.
    signature = [keras.InputSpec(x.dtype.name, x.shape)] if BACKEND == "torch" else None
    exported.export(str(tmp_path / name), kind, verbose=False, input_signature=signature)
    y = run(str(tmp_path / name), x)
    np.testing.assert_allclose(y.ravel(), expected, atol=1e-4 * abs(expected).max())


@pytest.mark.slow
@everywhere
def test_exporting_leaves_no_constants_in_the_model(rng, tmp_path):
    model = keras.Sequential([keras.Input((4,)), BatchWhitening(method="zca", momentum=0)])
    x, (name, _) = 5 * data_for(model, rng, 50), FILES[FORMATS[0]]
    model(x)
    model.export(str(tmp_path / name), format=FORMATS[0], verbose=False)
    trained = keras.ops.convert_to_numpy(model(x, training=True))
    np.testing.assert_allclose(model.predict(x, verbose=0), trained, atol=1e-5)
