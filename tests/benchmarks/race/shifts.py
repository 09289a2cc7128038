"""How trained networks fare on changed images, before and after `recalibrate`."""

from functools import partial

import numpy as np
from scipy import ndimage

from bwkeras import recalibrate
from tests.benchmarks.race.training import accuracy, scaled


def blurred(images):
    return ndimage.uniform_filter(images.astype(np.float32), 3, axes=(1, 2))


def noisy(deviation, images):
    return images + deviation * np.random.default_rng(0).standard_normal(images.shape, np.float32)


SHIFTS = {"blur": blurred, "noise 5": partial(noisy, 5), "noise 20": partial(noisy, 20)}


def before_and_after(model, parts, shift):
    """The new statistics come from other images than those tested, and need no labels."""
    test = parts.test._replace(images=shift(parts.test.images))
    before = accuracy(model, test)
    recalibrate(model, scaled(shift(parts.validation.images[:1000])), verbose=False)
    return {"before": before, "after": accuracy(model, test)}
