"""`convert(data=...)` and then `freeze(to="batch_norm")` give back the module that went in."""

import numpy as np
import pytest
import torch
from torch import nn

from bwref.torch import convert, freeze
from tests.ref.torch.surgery.networks import assert_predicts

LINEAR = [
    lambda inputs, bias: nn.Conv2d(inputs, 8, 3, padding=1, bias=bias),
    lambda inputs, bias: nn.Conv2d(inputs, 8, 1, groups=2, bias=bias),
    lambda inputs, bias: nn.ConvTranspose2d(inputs, 8, 1, bias=bias),
]


def random_module(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    module, inputs = nn.Sequential(), 4
    for _ in range(pick(1, 2, 3)):
        settings = {"eps": pick(1e-5, 0.1), "momentum": pick(0.1, 0.0, None)}
        norm = nn.BatchNorm2d(8, affine=pick(True, True, False), **settings)
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
        norm.num_batches_tracked.fill_(pick(0, 1000))
        if norm.affine:  # Zero and negative scales are the hard ones.
            norm.weight.data = torch.tensor(rng.choice([0.5, 2, -1, 0], 8)).float()
            norm.bias.data.normal_()
        block = [pick(*LINEAR)(inputs, pick(True, False)), norm, nn.ReLU()]
        module.extend(pick(block, [nn.Sequential(*block)]))
        inputs = 8
    module.train(pick(True, False))
    for each in module.modules():
        each.training &= pick(True, True, False)
    for parameter in module.parameters():
        parameter.requires_grad_(pick(True, True, False))
    return module


def described(module):
    flags = {name: x.requires_grad for name, x in module.named_parameters()}
    return repr(module), flags


@pytest.mark.parametrize("seed", range(40))
def test_a_round_trip_changes_nothing(seed):
    torch.manual_seed(seed)
    module, x = random_module(np.random.default_rng(seed)), torch.randn(32, 4, 5, 5)
    settings = {"method": ["itn-cor", "zca", "cholesky"][seed % 3], "group_size": 4}
    back = freeze(converted := convert(module, data=x, **settings), to="batch_norm", data=x)
    assert described(back) == described(module)
    torch.testing.assert_close(back.state_dict(), module.state_dict(), rtol=0, atol=0)

    # After training the weights differ, and the rest must not.
    for parameter in converted.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    back = freeze(converted, to="batch_norm", data=x)
    assert described(back) == described(module)
    assert_predicts(back, converted, x)
