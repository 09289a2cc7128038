"""One whole schedule of a small CNN in PyTorch, whose batch norm is the fastest on a CPU."""

from typing import NamedTuple

import torch
from torch import nn

from bwref.torch import BatchWhitening, PatchWhitening
from tests.benchmarks.race.muon import Muon
from tests.benchmarks.whole_steps import CLASSES, NETWORKS

BATCH_SIZE, MOMENTUM, WARM_UP, SHIFT = 128, 0.9, 0.1, 2
EVERY_NORM = tuple(range(6))


class Recipe(NamedTuple):
    """What a contender does to the network, and what trains it."""

    whitened: tuple = ()  # positions among the six norms
    group_size: int = 16
    iterations: int = 5
    method: str = "itn-cor"
    patches: bool = False
    default_patches: bool = False  # in place of fully white ones
    optimizer: str = "sgd"
    momentum: float | str = 0.1
    shrinkage: float | None = 0


class Run(NamedTuple):
    network: str
    recipe: Recipe
    epochs: int
    rate: float
    decay: float
    seed: int = 0
    images: int = 45_000
    augment: bool = True

    @property
    def steps(self):
        return self.epochs * (self.images // BATCH_SIZE)


def scaled(images):
    return (images.contiguous(memory_format=torch.channels_last) - 120.0).div_(64)


def network(name, recipe, images):
    """``images`` are what a `PatchWhitening` adapts to."""
    stack = []
    for index, (inputs, width, stride) in enumerate(NETWORKS[f"{name} CNN"].blocks):
        if recipe.patches and index == 0:
            # The same first convolution, in two factors of which only the second learns.
            settings = {} if recipe.default_patches else {"method": "zca", "shrinkage": 5e-4}
            patches = PatchWhitening(inputs, 3, stride, **settings).adapt(scaled(images[:1000]))
            stack += [
                nn.ZeroPad2d(1),
                patches,
                nn.Conv2d(patches.out_channels, width, 1, bias=False),
            ]
        else:
            stack.append(nn.Conv2d(inputs, width, 3, stride, 1, bias=False))
        if index in recipe.whitened:
            names = ("method", "group_size", "iterations", "momentum", "shrinkage")
            norm = BatchWhitening(width, **{each: getattr(recipe, each) for each in names})
        else:
            norm = nn.BatchNorm2d(width)
        stack += [norm, nn.ReLU(inplace=True)]
    model = nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))
    for layer in model:
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    return model


def optimizers(model, run):
    """Only the kernels decay. Beside Muon, Adam trains the rest, as in Optax."""
    kernels = [each for each in model.parameters() if each.ndim == 4]
    rest = [each for each in model.parameters() if each.ndim != 4]
    if run.recipe.optimizer == "muon":
        muon = Muon(kernels, run.rate, MOMENTUM, run.decay)
        return [muon, torch.optim.Adam(rest, run.rate, fused=True)]
    groups = [{"params": kernels, "weight_decay": run.decay}, {"params": rest}]
    return [torch.optim.SGD(groups, run.rate, MOMENTUM, nesterov=True, fused=True)]


def batches(examples, run):
    """Shuffled batches. To augment one, it is shifted as a whole, and half of it is mirrored."""
    images, labels = examples.first(run.images)
    rng, side = torch.Generator().manual_seed(run.seed), images.shape[-1]
    if run.augment:
        images = nn.functional.pad(images, (SHIFT,) * 4, "reflect")
    images = images.contiguous(memory_format=torch.channels_last)
    for _ in range(run.epochs):
        order = torch.randperm(len(labels), generator=rng)
        for chosen in order[: len(order) // BATCH_SIZE * BATCH_SIZE].split(BATCH_SIZE):
            x = images[chosen]
            if run.augment:
                top, left = torch.randint(2 * SHIFT + 1, (2,), generator=rng).tolist()
                x = x[..., top : top + side, left : left + side]
                x[: BATCH_SIZE // 2] = x[: BATCH_SIZE // 2].flip(-1)
            yield scaled(x), labels[chosen]


def steps(model, examples, run):
    """Take one training step for each item. The rate rises linearly, and then falls to zero."""
    updaters = optimizers(model, run)
    for step, (x, labels) in enumerate(batches(examples, run)):
        share = min((step + 1) / WARM_UP, (run.steps - step) / (1 - WARM_UP)) / run.steps
        model.zero_grad()
        nn.functional.cross_entropy(model(x), labels, label_smoothing=0.1).backward()
        for updater in updaters:
            for group in updater.param_groups:
                group["lr"] = run.rate * share
            updater.step()
        yield


def trained(run, examples):
    torch.manual_seed(run.seed)
    model = network(run.network, run.recipe, examples.images)
    for _ in steps(model, examples, run):
        pass
    return model
