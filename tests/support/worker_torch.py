"""One of two processes of a `torch.distributed` group."""

import sys
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np
import torch

from bwkeras import layers
from tests.support import harness, replicas

MESHES = [(2, 1), (1, 2)]


def step(scenario, rank):
    layer, (x, dy, mask) = scenario.layer(), scenario.batch(rank)
    return (*harness.run(layer, x, dy, mask=mask), harness.statistics(layer))


def train_in_parallel(rank):
    """Three steps of DistributedDataParallel, or of one process if ``rank`` is None."""
    model = replicas.network(synchronized=True)
    x = torch.randn(3, 32, 7, generator=torch.Generator().manual_seed(0))
    module = model if rank is None else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for batch in x if rank is None else x[:, rank::2]:
        optimizer.zero_grad()
        torch.mean((module(batch, training=True) - batch[:, :1]) ** 2).backward()
        optimizer.step()
    return model.get_weights()


def train_on_a_mesh(shape, copies=1):
    """Every kind of norm under ``ModelParallel``, or in one process if ``shape`` is None.

    Every process feeds the same examples, so a mesh's batch has so many ``copies`` of them.
    """
    scope = nullcontext()
    if shape:
        mesh = keras.distribution.DeviceMesh(shape, ["batch", "model"])
        layouts = keras.distribution.LayoutMap(mesh)
        layouts[".*first/kernel"] = (None, "model")
        options = {"batch_dim_name": "batch", "auto_shard_dataset": False}
        scope = keras.distribution.ModelParallel(layout_map=layouts, **options).scope()
    with scope:
        keras.utils.set_random_seed(0)
        kinds = (layers.BatchWhitening, layers.InstanceWhitening, layers.SwitchableWhitening)
        stack = [keras.Input((12, 7)), keras.layers.Dense(8, name="first")]
        stack += [kind(group_size=4) for kind in kinds]
        model = keras.Sequential([*stack, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x = torch.randn(16, 12, 7, generator=torch.Generator().manual_seed(0)).numpy()
        x = np.tile(x, (copies, 1, 1))
        model.fit(x, x[..., :1], batch_size=len(x), epochs=2, shuffle=False, verbose=0)
        return model.get_weights()


def penalty_gradients(rank):
    scenario = replicas.Scenario()
    x, dy, _ = scenario.batch(rank)
    gradients = harness.native.penalty_gradients(scenario.layer(), "eager", x, dy)
    return [harness.to_numpy(gradient) for gradient in gradients]


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), None, 2, rank)
    results = {scenario: step(scenario, rank) for scenario in replicas.SCENARIOS}
    results.update(trained=train_in_parallel(rank), penalty=penalty_gradients(rank))
    results.update({shape: train_on_a_mesh(shape) for shape in MESHES})
    replicas.save_results(folder, rank, results)
    torch.distributed.barrier()  # Neither may close its connections while the other still reads.
    torch.distributed.destroy_process_group()
