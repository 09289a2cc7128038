"""A `strategy.run` step; as a program, one worker of a MultiWorkerMirroredStrategy."""

import sys
from pathlib import Path

import tensorflow as tf

from tests.support import on_tensorflow as native
from tests.support import replicas

# Only the exchange differs from that between two devices of one process.
ACROSS_WORKERS = [replicas.Scenario(first=0), replicas.Scenario(synchronized=False)]


def step(strategy, scenario):
    """Each local replica's (y, dx, d_weights, statistics)."""
    with strategy.scope():
        layer = scenario.layer()

    def share(context):
        batch = scenario.batch(int(context.replica_id_in_sync_group))
        return [tf.constant(array) for array in batch if array is not None]

    def replica_step(batch):
        x, dy, mask = (*batch, None)[:3]

        def loss(x):
            y = layer(x, training=True, mask=mask)
            return tf.reduce_sum(y * dy), y

        y, (dx, *d_weights) = native.gradients(loss, x, layer.trainable_weights)
        return y, dx, d_weights, [tf.identity(w.value) for w in layer.non_trainable_weights[:2]]

    batches = strategy.experimental_distribute_values_from_function(share)
    results = tf.function(lambda b: strategy.run(replica_step, (b,)), autograph=False)(batches)
    return tf.nest.map_structure(lambda t: t.numpy(), strategy.experimental_local_results(results))


if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    results = {scenario: step(strategy, scenario)[0] for scenario in ACROSS_WORKERS}
    replicas.save_results(Path(sys.argv[2]), sys.argv[1], results)
