"""The layer under tf.distribute, on two logical devices and in two processes."""

import json
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

from bwkeras._experiments.training import devices
from bwkeras.layers import SwitchableWhitening
from tests.support import replicas
from tests.support.linear_gan import assert_follows_numpy, linear_gan
from tests.support.oracle import assert_close
from tests.support.worker_tensorflow import ACROSS_WORKERS, step


@pytest.fixture(scope="module")
def mirrored():
    return devices.strategy(*tf.config.list_logical_devices("CPU"))


@pytest.mark.parametrize("scenario", replicas.SCENARIOS, ids=str)
def test_mirrored_strategy(mirrored, scenario):
    replicas.assert_replicas(scenario, step(mirrored, scenario))


def test_synchronized_fit_equals_one_device(mirrored):
    with mirrored.scope():
        model = replicas.network(synchronized=True)
    for pair in zip(replicas.fit(model), replicas.fit(replicas.network()), strict=True):
        assert_close(*pair, 1e-4)


def test_unsynchronized_fit_keeps_the_replicas_equal(mirrored):
    with mirrored.scope():
        model = replicas.network()
    initial = [weight.numpy() for weight in model.weights]
    replicas.fit(model)
    for weight, start in zip(model.weights, initial, strict=True):
        first, second = mirrored.experimental_local_results(weight.value)
        np.testing.assert_array_equal(first.numpy(), second.numpy())
        assert not np.allclose(first.numpy(), start)


def test_a_gan_on_two_devices_equals_numpy(mirrored):
    with mirrored.scope():
        gan = linear_gan(n_dis=3)
        gan.compile(keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.2), "non_saturating")
    assert_follows_numpy(gan, "non_saturating")


def test_multi_worker_strategy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    environments = [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})}
        for rank in (0, 1)
    ]
    results = replicas.run_workers("tests.support.worker_tensorflow", tmp_path, environments)
    for scenario in ACROSS_WORKERS:
        replicas.assert_replicas(scenario, results[scenario])


def test_synchronized_switchable_whitening_equals_one_device(mirrored):
    def trained():
        keras.utils.set_random_seed(0)
        whitening = SwitchableWhitening(group_size=4, synchronized=True)
        stack = [keras.Input((5, 7)), keras.layers.Dense(6, use_bias=False), whitening]
        model = keras.Sequential(stack)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    with mirrored.scope():
        models = [trained()]
    x = np.random.default_rng(0).normal(size=(14, 5, 7)).cumsum(0).astype("float32")
    for model in (models := [*models, trained()]):
        model.fit(x, np.sin(x[..., :6]), batch_size=8, shuffle=False, verbose=0)
    for pair in zip(*(model.get_weights() for model in models), strict=True):
        assert_close(*pair, 1e-4)
