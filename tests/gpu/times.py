"""The default layer and a ResNet beside the framework's own batch norm, in bfloat16."""

import os
from functools import partial
from unittest import mock

import keras
import numpy as np

from bwkeras import layers, models
from tests.benchmarks.contenders import Case, engine
from tests.benchmarks.gpu_model import kernels
from tests.benchmarks.timing import medians
from tests.gpu.checks import BACKEND, MODE, has_triton, in_one_line

STAGES = [(256, 56 >> i, 56 >> i, 64 << i) for i in range(4)]
REPEATS = (
    10  # steps between two waits for the device, so that the host can run ahead as in training
)


def _keras_layer(shape, whitens):
    return Case(shape, 64).training([name := "itn-cor" if whitens else "BN"], MODE)[name]


def _keras_resnet(shape, width, whitens):
    norm = layers.BatchWhitening if whitens else keras.layers.BatchNormalization
    model = models.resnet(shape[1:], 10, norm, width=width, placement="C")
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    labels = keras.ops.convert_to_tensor(np.arange(shape[0]) % 10)
    return engine.train_step(model, MODE, Case(shape, None).tensor(0), labels)


# Keras's batch norm is slow on PyTorch, so there the modules meet PyTorch's own.


def _torch_step(module, shape):
    import torch

    device = "cuda" if engine.GPU else "cpu"
    module = module.to(device, memory_format=torch.channels_last)
    x = torch.randn(shape, device=device, dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    forward = torch.autocast(device, torch.bfloat16)(module)
    dy = torch.randn_like(forward(x))

    def steps():
        for _ in range(REPEATS):
            torch.autograd.grad(forward(x), [x, *module.parameters()], dy)

    run = engine.compiled(steps, MODE)
    run.steps = REPEATS
    return run


def _torch_norm(whitens):
    from torch import nn

    from bwref.torch import BatchWhitening

    return BatchWhitening if whitens else nn.BatchNorm2d


def _torch_layer(shape, whitens):
    return _torch_step(_torch_norm(whitens)(shape[-1]), shape)


def _torch_resnet(shape, width, whitens):
    from torch import nn

    def unit(inputs, outputs, side, stride, norm=nn.BatchNorm2d):
        return [nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), norm(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            first = unit(inputs, outputs, 3, outputs // inputs, _torch_norm(whitens))
            self.body = nn.Sequential(*first, nn.ReLU(), *unit(outputs, outputs, 3, 1))
            self.skip = nn.Sequential(*(unit(inputs, outputs, 1, 2) if outputs > inputs else []))

        def forward(self, x):
            return (self.body(x) + self.skip(x)).relu()

    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = [*unit(3, width, 7, 2, _torch_norm(whitens)), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return _torch_step(nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head), shape)


def _modelled(step):
    """The H100 model's price of the kernels that XLA has compiled for this device."""
    return sum(kernel.seconds() for kernel in kernels.read(step.hlo()))


def row(name, step_of, seconds, choice=""):
    label = f"{name}, {choice}" if choice else name
    try:
        with mock.patch.dict(os.environ, BWREF_KERNELS=choice):
            steps = {whitens: step_of(whitens) for whitens in (False, True)}
            times = medians(steps, seconds, rounds=3, settle=False)
        modelled = "" if BACKEND == "torch" else _modelled(steps[True]) / _modelled(steps[False])
    except Exception as error:  # One case's crash must not cost the later ones their figures.
        return [label, "", "", "", in_one_line(error)]
    each = 1e3 * times[False] / getattr(steps[False], "steps", 1)
    return [label, each, times[True] / times[False], modelled, "passed"]


def rows(*, tiny):
    keras.config.set_dtype_policy("mixed_bfloat16")
    on_torch = BACKEND == "torch"
    layer, resnet = (_torch_layer, _torch_resnet) if on_torch else (_keras_layer, _keras_resnet)
    first, *others = [(4, 8, 8, 8)] if tiny else STAGES
    cases = [("×".join(map(str, shape)), partial(layer, shape)) for shape in (first, *others)]
    if on_torch or not tiny:  # XLA takes a minute to compile it for a CPU.
        images, width = ((8, 32, 32, 3), 2) if tiny else ((128, 224, 224, 3), 64)
        name = f"ResNet-18 at batch {images[0]}, with the stem and one norm a block whitened"
        cases.insert(1, (name, partial(resnet, images, width)))
    for name, step_of in cases:
        for choice in ["", *["triton"] * has_triton()]:
            yield row(name, step_of, 0 if tiny else 1, choice)
