"""A converted regression whose norms come one dense layer after dropout."""

import warnings

import pytest
import torch
from torch import nn

from bwref.torch import convert


def error_after_training(model, x, y):
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 8e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 256)
    for rows in torch.randint(8192, (256, 256)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    return nn.functional.mse_loss(model.eval()(x[8192:]), y[8192:]).item()


@pytest.mark.slow
def test_it_stays_within_twice_the_error_of_batch_norm():
    torch.manual_seed(0)
    factors = torch.randn(10_192, 8)
    x, y = factors @ torch.randn(8, 32) / 8**0.5 + 0.1 * torch.randn(10_192, 32), factors[:, :1]
    stack = []
    for inputs in (32, 128):
        stack += [nn.Dropout(0.2), nn.Linear(inputs, 128), nn.BatchNorm1d(128), nn.ReLU()]
    old = nn.Sequential(*stack, nn.Linear(128, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        new = convert(old)
    assert error_after_training(new, x, y) < 2 * error_after_training(old, x, y)
