"""How trained networks fare on changed images, before and after `recalibrate`."""

import torch
from torch import nn

from bwref.torch import recalibrate
from tests.benchmarks.race.data import accuracy
from tests.benchmarks.race.training import scaled


def blurred(images):
    return nn.functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)


def noisy(images, deviation=20):
    return images + deviation * torch.randn(
        images.shape, generator=torch.Generator().manual_seed(0)
    )


SHIFTS = {"blur": blurred, "noise": noisy}


def before_and_after(model, parts, shift):
    """The new statistics come from other images than those tested, and need no labels."""
    test = parts.test._replace(images=shift(parts.test.images.float()))
    before = accuracy(model, test, scaled)
    recalibrate(model, scaled(shift(parts.validation.images[:1000].float())))
    return {"before": before, "after": accuracy(model, test, scaled)}
