"""What training does only on TensorFlow: tracing, `tf.data`, and replicas on several devices."""

import keras
import pytest
import tensorflow as tf

from bwkeras._experiments.training import devices, estimates
from tests.keras.experiments.test_feeds import (  # noqa: F401  (Here they pass through tf.data.)
    folder,
    test_a_broken_jpeg_is_named_when_it_is_needed,
)
from tests.keras.experiments.test_runs import GAN, train, weights, workspace  # noqa: F401
from tests.support import on_tensorflow as native  # noqa: F401  (It makes two logical devices.)
from tests.support.oracle import assert_close


@pytest.mark.slow
def test_the_training_step_is_traced_once(monkeypatch):
    traces, call = [], estimates.TwoEstimates.call

    def counted(layer, inputs, training=None, mask=None):
        traces.extend([layer] if training else [])
        return call(layer, inputs, training, mask)

    monkeypatch.setattr(estimates.TwoEstimates, "call", counted)
    train(norm="itn-2", epochs=2, steps=2)
    assert len(traces) == len(set(traces)) > 0


@pytest.mark.slow
def test_two_devices_train_as_one(monkeypatch):
    alone = weights(train(epochs=1, steps=3))
    monkeypatch.setattr(devices, "accelerators", lambda: tf.config.list_logical_devices("CPU"))
    with devices.scope(devices.resolve("auto")):
        assert tf.distribute.get_strategy().num_replicas_in_sync == 2
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    assert keras.config.dtype_policy().name == "float32"
    assert_close(weights(train(epochs=1, steps=3, runs="two")), alone, 1e-4)


@pytest.mark.slow
def test_a_gan_trains_on_two_devices_in_mixed_precision(monkeypatch):
    monkeypatch.setattr(devices, "accelerators", lambda: tf.config.list_logical_devices("CPU"))
    result = train(GAN, norm="cd", recovery="conditional", policy="mixed_bfloat16", epochs=1)
    assert result["status"] == "finished"
    assert result["fid"] != result["fid_by_g"]


@pytest.mark.parametrize(("version", "policy"), [((7, 5), "float32"), ((8, 0), "mixed_bfloat16")])
def test_auto_takes_bfloat16_only_on_gpus_that_have_it(monkeypatch, version, policy):
    for name in ("list_logical_devices", "get_visible_devices"):
        monkeypatch.setattr(tf.config, name, lambda kind: ["a GPU"])
    details = {"compute_capability": version}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: details)
    assert devices.resolve("auto") == policy
