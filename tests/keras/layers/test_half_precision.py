"""Every layer and network in both half types under XLA, as Keras runs them on a GPU."""

from functools import partial

import keras
import numpy as np
import pytest

from bwkeras import layers, models
from tests.support.harness import BACKEND

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* cannot whiten")]


@pytest.fixture(params=["mixed_bfloat16", "mixed_float16"])
def policy(request, monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", "portable-accelerator")
    keras.config.set_dtype_policy(request.param)
    yield request.param
    keras.config.set_dtype_policy("float32")


def every_layer(x, labels):
    (fitted := layers.Whitening()).adapt(x)
    (patches := layers.PatchWhitening(1)).adapt(x[:, None])
    inputs = [keras.Input(x.shape[1:]), keras.Input((), dtype="int32")]
    stack = [
        fitted,
        layers.BatchWhitening(iterations=2),
        layers.InstanceWhitening(iterations=2),
        layers.GroupWhitening(groups=2, iterations=2),
        layers.SwitchableWhitening(iterations=2),
        layers.Uout(0.0),
    ]
    outputs = [layer(inputs[0]) for layer in stack]
    outputs += [layers.ConditionalColoring(3, num_bases=n)(inputs) for n in (None, 2)]
    outputs.append(patches(inputs[0][:, None])[:, 0])
    tested = {type(each).__name__ for each in keras.Model(inputs, outputs).layers}
    assert tested >= set(layers.__all__)
    return keras.Model(inputs, outputs)


def test_every_layer_trains(policy, rng):
    x, labels = rng.normal(size=(16, 10, 4)).astype("float32"), rng.integers(3, size=16)
    model = every_layer(x, labels)
    model.compile(
        keras.optimizers.SGD(0.1),
        ["mse"] * 9,
        jit_compile=BACKEND != "torch",
        auto_scale_loss=False,
    )
    losses = [model.train_on_batch([x, labels], [2 * x] * 9)[0] for _ in range(2)]
    assert 0 < losses[1] < losses[0]
    for y in traced(model, [x, labels]):
        assert keras.backend.standardize_dtype(y.dtype) == policy.removeprefix("mixed_")


def traced(model, inputs):
    """The outputs in training as XLA would get them. Compiling them all would take minutes."""
    inputs = keras.tree.map_structure(keras.ops.convert_to_tensor, inputs)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        function = tf.function(partial(model, training=True), jit_compile=True, autograph=False)
        return function.get_concrete_function(inputs).structured_outputs
    if BACKEND == "jax":
        import jax

        state = (model.trainable_variables, model.non_trainable_variables)
        return jax.eval_shape(lambda x: model.stateless_call(*state, x, training=True)[0], inputs)
    return model(inputs, training=True)


def test_every_network_traces(policy):
    norm, shape = partial(layers.BatchWhitening, iterations=1), (16, 16, 3)
    images, codes, labels = (
        np.ones((4, *shape), "float32"),
        np.ones((4, 8), "float32"),
        np.arange(4),
    )
    found = [
        (models.mlp(shape, 4, norm, width=4, depth=1), images),
        (models.vgg(shape, 4, norm, width=2), images),
        (models.resnet(shape, 4, norm, width=2, placement="B"), images),
    ]
    for architecture in ("dcgan", "resnet"):
        options = {"architecture": architecture, "width": 8, "num_classes": 4}
        found.append((models.generator(shape, norm, latent_size=8, **options), [codes, labels]))
        found.append((models.discriminator(shape, **options), [images, labels]))
    for model, inputs in found:
        y = traced(model, inputs)
        assert tuple(y.shape) == (4, *model.outputs[0].shape[1:])
        assert keras.backend.standardize_dtype(y.dtype) == model.outputs[0].dtype
