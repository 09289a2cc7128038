"""Images in three parts: to train on, to tune on, and to test once."""

import os
from typing import NamedTuple

import torch

HELD_OUT = 5000


class Examples(NamedTuple):
    images: torch.Tensor
    labels: torch.Tensor

    def first(self, count):
        return Examples(self.images[:count], self.labels[:count])


class Parts(NamedTuple):
    train: Examples
    validation: Examples
    test: Examples


def load(source):
    """Bytes with channels last in memory. The validation images are a fixed random draw."""
    os.environ.setdefault("KERAS_BACKEND", "torch")
    from bwkeras._experiments import datasets

    data = datasets.load(source)
    train, test = (
        Examples(torch.tensor(part.x).movedim(-1, 1), torch.tensor(part.y).long())
        for part in (data.train, data.test)
    )
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    parts = (order[HELD_OUT:], order[:HELD_OUT])
    return Parts(*(Examples(train.images[part], train.labels[part]) for part in parts), test)


@torch.no_grad()
def accuracy(model, examples, prepare):
    """In percent. ``prepare`` turns bytes into the model's inputs."""
    model.eval()
    predictions = torch.cat([model(prepare(x)).argmax(1) for x in examples.images.split(250)])
    return 100 * (predictions == examples.labels).double().mean().item()
