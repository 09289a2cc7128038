"""Images in three parts: to train on, to tune on, and to test once."""

from typing import NamedTuple

import numpy as np

from bwkeras._experiments import datasets

HELD_OUT = 5000


class Examples(NamedTuple):
    images: np.ndarray  # bytes, with channels last
    labels: np.ndarray


class Parts(NamedTuple):
    train: Examples
    validation: Examples
    test: Examples


def load(source):
    """The validation images are a fixed random draw from the training images."""
    data = datasets.load(source)
    order = np.random.default_rng(0).permutation(len(data.train.y))
    train, validation = (
        Examples(data.train.x[part], data.train.y[part])
        for part in (order[HELD_OUT:], order[:HELD_OUT])
    )
    return Parts(train, validation, Examples(data.test.x, data.test.y))
