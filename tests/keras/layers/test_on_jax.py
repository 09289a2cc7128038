"""The layer under JAX's own engines: sharding, eager execution and forward mode."""

import jax
import keras
import numpy as np
import pytest

import bwref
from bwkeras._experiments import datasets
from bwkeras._experiments.datasets import feeds
from bwkeras._experiments.training import devices, sgd
from bwkeras.layers import BatchWhitening
from bwkeras.models import mlp
from bwref._arrays.namespaces.jax import JaxNamespace
from tests.support import oracle, replicas
from tests.support.harness import native, run, statistics
from tests.support.oracle import DEFAULT, assert_close


@pytest.fixture
def distribution():
    assert len(jax.devices("cpu")) == 2
    return keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu"))


def test_data_parallel_fit_equals_one_device(distribution):
    # One program sees the whole batch, so this needs no `synchronized`. The next test sets it.
    with distribution.scope():
        model = replicas.network()
        results = replicas.fit(model)
    assert len(model.layers[1].moving_covariance.value.devices()) == 2
    for pair in zip(results, replicas.fit(replicas.network()), strict=True):
        assert_close(*pair, 1e-4)


@pytest.mark.parametrize("method", [DEFAULT, "pca"])
def test_shards_with_unequal_numbers_of_samples(distribution, method):
    # Shards have one shape, so it is the mask that makes their batches unequal.
    scenario = replicas.Scenario(method, masked=True)
    x, dy, mask = scenario.batch()
    assert mask[:12].sum() != mask[12:].sum()
    sharded = (
        jax.device_put(a, distribution.get_data_layout(a.shape).backend_layout)
        for a in (x, dy, mask)
    )
    with distribution.scope():
        layer = scenario.layer()
        y, (dx, *d_weights) = native.stepper(layer, "jit", True, None)(*sharded)
    assert len(y.devices()) == 2
    expected = jax.tree.leaves(scenario.on_one_device())
    for pair in zip([y, dx, *d_weights, *statistics(layer)], expected, strict=True):
        assert_close(*pair, 1e-4)


def test_the_experiments_train_on_two_devices_as_on_one(monkeypatch):
    feed = feeds.InMemory(datasets.load("digits"))  # 359 test images, which two cannot share

    def train():
        with devices.scope("float32"):
            model = mlp(feed.shape, 10, BatchWhitening, width=4, depth=1, seed=0)
            course = sgd.train(model, feed, sgd.Regimen(1, 64, 0.1, 0), "")
        return model.weights[0].value, course.epochs[0]

    _, alone = train()
    monkeypatch.setattr(devices, "accelerators", jax.devices)
    weight, shared = train()
    assert len(weight.devices()) == 2
    assert shared == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("method", [DEFAULT, "zca"])
def test_eager_gradient(rng, method):
    x, dy = oracle.correlated(rng, (24, 3, 6)), rng.normal(size=(24, 3, 6))
    step = run(BatchWhitening(method=method, group_size=4), x, dy, "eager")
    oracle.assert_gradient(
        step.dx, oracle.loss_near(x, dy, method, shrinkage=None, group_size=4), x, 2e-4
    )


def test_equal_layers_share_the_trace_of_their_matrices(rng, monkeypatch):
    traces, eigh = [], JaxNamespace.eigh
    monkeypatch.setattr(JaxNamespace, "eigh", lambda *given: traces.append(1) or eigh(*given))
    for rows, epsilon in [(20, 0.125), (30, 0.125), (30, 0.375)]:
        x = oracle.correlated(rng, (rows, 3))
        y = run(BatchWhitening(epsilon=epsilon, method="zca"), x).y
        assert_close(y, oracle.layer(x, "zca", epsilon=epsilon), 1e-4)
    assert len(traces) == 2


def test_forward_mode_in_training_raises():
    layer, x = BatchWhitening(group_size=2), np.eye(4, dtype="float32")
    layer.build(x.shape)
    weights, state = (
        [v.value for v in vs] for vs in (layer.trainable_weights, layer.non_trainable_weights)
    )
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: layer.stateless_call(weights, state, x, training=True)[0], (x,), (x,))


@pytest.mark.parametrize(
    ("preset", "coarse"),
    [
        *((name, False) for name in ("F32_F32_F32", "TF32_TF32_F32_X3", "BF16_BF16_F32_X6")),
        *((name, True) for name in ("default", "TF32_TF32_F32", "BF16_BF16_F32")),
    ],
)
def test_a_gpu_multiplies_as_finely_as_the_user_asks(monkeypatch, preset, coarse):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision(preset):
        text = str(jax.make_jaxpr(lambda x: bwref.whiten(x, "itn"))(np.ones((9, 4), "float32")))
    assert ("Precision.HIGH," in text) == coarse
