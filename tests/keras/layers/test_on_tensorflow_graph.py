"""The graph that the layer traces."""

import pytest
import tensorflow as tf

from bwkeras.layers import BatchWhitening
from tests.support import on_tensorflow as native
from tests.support.oracle import TRACED_METHODS


def operations(features, **arguments):
    layer = BatchWhitening(group_size=16, **arguments)
    layer.build((None, features))

    def step(x):
        loss = lambda x: (tf.reduce_sum(layer(x, training=True) ** 3), None)  # noqa: E731
        return native.gradients(loss, x, layer.trainable_weights)

    traced = native.compiled(step, "graph").get_concrete_function(tf.TensorSpec((None, features)))
    return [op.type for op in traced.graph.get_operations()]


def test_the_graph_stops_growing_with_the_number_of_groups(monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", "portable")
    assert len(operations(2048)) == len(operations(65_536)) < len(operations(1024)) < 1000


@pytest.mark.parametrize("method", TRACED_METHODS)
def test_no_python_runs_inside_the_graph(method):
    assert [name for name in operations(20, method=method) if "PyFunc" in name] == []


def test_a_tape_reaches_the_statistics_after_an_eager_inference():
    layer, x = BatchWhitening(method="bn"), tf.ones((1, 1))
    layer(x)
    with tf.GradientTape() as tape:
        tape.watch(layer.moving_covariance.value)
        y = layer(x)
    assert float(tape.gradient(y, layer.moving_covariance.value)[0, 0, 0]) == pytest.approx(-0.5)
