"""Whole training steps of four networks with every norm whitened, beside batch norm.

A step is the forward pass, the loss, the backward pass and an update by SGD with momentum.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from tests.benchmarks.timing import medians, table

CLASSES, RATE, MOMENTUM = 10, 1e-3, 0.9
GROUP_SIZES = (16, 64)


class Network(NamedTuple):
    """Blocks of a 3 × 3 convolution or a dense layer, a norm and a ReLU, and then a classifier."""

    shape: tuple  # of a batch, with channels last
    blocks: tuple  # each one's inputs, outputs and stride

    @property
    def has_images(self):
        return len(self.shape) == 4

    def batch(self):
        rng = np.random.default_rng(0)
        x = rng.standard_normal(self.shape, np.float32)
        return x, rng.integers(CLASSES, size=len(x))


def _cnn(*stages):
    widths = (3, *(width for width in stages for _ in range(2)))
    return Network((128, 32, 32, 3), tuple(zip(widths[:-1], widths[1:], (2, 1) * 3, strict=True)))


NETWORKS = {
    "narrow CNN": _cnn(16, 32, 64),
    "wide CNN": _cnn(32, 64, 128),
    "uneven CNN": _cnn(24, 72, 100),
    "MLP": Network((64, 768), ((768, 256, 1), (256, 256, 1), (256, 256, 1))),
}


# Each of these gives a function that takes one step. A `group_size` of None means batch norm.


def on_keras(mode, network, group_size):
    import keras
    from keras import layers

    from bwkeras.layers import BatchWhitening
    from tests.benchmarks.contenders import engine

    stack = [keras.Input(network.shape[1:])]
    for _, width, stride in network.blocks:
        if network.has_images:
            stack.append(layers.Conv2D(width, 3, stride, "same", use_bias=False))
        else:
            stack.append(layers.Dense(width, use_bias=False))
        norm = BatchWhitening(group_size=group_size) if group_size else layers.BatchNormalization()
        stack += [norm, layers.ReLU()]
    stack += [layers.GlobalAveragePooling2D()] if network.has_images else []
    model = keras.Sequential([*stack, layers.Dense(CLASSES)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(RATE, MOMENTUM), loss)
    model.optimizer.build(model.trainable_variables)
    # Not `train_on_batch`, whose own overhead would flatter the ratio.
    return engine.train_step(model, mode, *map(keras.ops.convert_to_tensor, network.batch()))


def on_torch(network, group_size, *, compiled=False):
    import torch
    from torch import nn

    from bwref.torch import BatchWhitening

    stack = []
    for inputs, width, stride in network.blocks:
        if network.has_images:
            linear, norm = nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        else:
            linear, norm = nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width)
        norm = BatchWhitening(width, group_size=group_size) if group_size else norm
        stack += [linear, norm, nn.ReLU(inplace=True)]
    stack += [nn.AdaptiveAvgPool2d(1), nn.Flatten()] if network.has_images else []
    model = nn.Sequential(*stack, nn.Linear(width, CLASSES)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, fused=True)
    x, labels = map(torch.tensor, network.batch())
    x = x.movedim(-1, 1)
    if compiled:
        model = torch.compile(model, fullgraph=True, dynamic=False)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def on_flax(network, group_size):
    import jax
    import optax
    from flax import nnx

    from bwref.flax import BatchWhitening

    stack, rngs = [], nnx.Rngs(0)
    norm = partial(BatchWhitening, group_size=group_size) if group_size else nnx.BatchNorm
    for inputs, width, stride in network.blocks:
        if network.has_images:
            linear = nnx.Conv(inputs, width, (3, 3), stride, use_bias=False, rngs=rngs)
        else:
            linear = nnx.Linear(inputs, width, use_bias=False, rngs=rngs)
        stack += [linear, norm(width, rngs=rngs), nnx.relu]
    stack += [lambda x: x.mean((1, 2))] if network.has_images else []
    model = nnx.Sequential(*stack, nnx.Linear(width, CLASSES, rngs=rngs))
    graph, parameters, statistics = nnx.split(model, nnx.Param, nnx.BatchStat)
    optimizer = optax.sgd(RATE, MOMENTUM)

    def loss(parameters, statistics, x, labels):
        model = nnx.merge(graph, parameters, statistics, copy=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(x), labels)
        return losses.mean(), nnx.state(model, nnx.BatchStat)

    def step(parameters, statistics, velocity, x, labels):
        gradients, statistics = jax.grad(loss, has_aux=True)(parameters, statistics, x, labels)
        updates, velocity = optimizer.update(gradients, velocity)
        return optax.apply_updates(parameters, updates), statistics, velocity

    # As a flat list, since the time to take a state apart would flatter the ratio.
    leaves, structure = jax.tree.flatten((parameters, statistics, optimizer.init(parameters)))
    flat = jax.jit(
        lambda leaves, *batch: jax.tree.leaves(step(*structure.unflatten(leaves), *batch))
    )
    batch = jax.device_put(network.batch())
    return lambda: jax.block_until_ready(flat(leaves, *batch))


def _report(title, step_of, seconds):
    def row(name):
        steps = {size: step_of(NETWORKS[name], size) for size in (None, *GROUP_SIZES)}
        times = medians(steps, seconds, rounds=21)
        return [name, 1e3 * times[None], *(times[size] / times[None] for size in GROUP_SIZES)]

    header = ["network", "BN, ms", *(f"groups of {size} ÷ BN" for size in GROUP_SIZES)]
    table(f"Whole steps, {title}", header, map(row, NETWORKS))


def keras_steps(mode, seconds):
    _report("Keras", partial(on_keras, mode), seconds)


def module_steps(mode, seconds):
    _report(*{"torch": ("PyTorch", on_torch), "jax": ("Flax", on_flax)}[mode], seconds)


def compiled_steps(mode, seconds):
    import torch

    torch.compiler.config.recompile_limit = 16  # Every network has `Sequential`'s one `forward`.

    def row(name):
        steps = {
            (size, compiled): on_torch(NETWORKS[name], size, compiled=compiled)
            for size in (None, 16)
            for compiled in (False, True)
        }
        return [name, *(1e3 * time for time in medians(steps, seconds, rounds=21).values())]

    header = ["network", "BN, ms", "compiled", "groups of 16, ms", "compiled"]
    table("Whole steps, with and without torch.compile", header, map(row, NETWORKS))


SUITES = {"steps": keras_steps, "module-steps": module_steps, "compiled-steps": compiled_steps}
