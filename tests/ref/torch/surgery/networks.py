"""Small trained networks, and what is asserted of their copies."""

import random

import numpy as np
import torch
from torch import nn

from bwref.torch import BatchWhitening
from tests.support.oracle import assert_close


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), norm(8)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


class Wired(nn.Module):
    """A convolution and a norm, which ``wiring`` connects."""

    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv2d(3, 3, 1), BatchWhitening(3), wiring

    def forward(self, x):
        return self.wiring(self, x)


class BatchNormAct2d(nn.BatchNorm2d):
    """As timm's."""

    def __init__(self, features):
        super().__init__(features)
        self.drop, self.act = nn.Dropout(), nn.PReLU()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


def trained(model, x):
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm | BatchWhitening):
            for parameter in norm.parameters():
                nn.init.normal_(parameter)
    with torch.no_grad():
        for _ in range(5):
            model.train()(x)
    return model.eval()


def network(x, norm=nn.BatchNorm2d, flat=nn.BatchNorm1d):
    head = [nn.Flatten(), nn.Dropout(0), nn.Linear(128, 10), flat(10)]
    return trained(nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), Block(norm), *head), x)


def assert_predicts(new, old, x, tolerance=1e-4):
    with torch.no_grad():
        assert_close(new(x), old.eval()(x), tolerance)


def global_random_state():
    return torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()  # noqa: NPY002


def assert_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def kinds(model):
    return [type(each) for each in model.modules()]
