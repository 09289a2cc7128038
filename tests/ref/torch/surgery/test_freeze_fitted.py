"""What `freeze` makes of `Whitening` and `PatchWhitening`."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import bwref
from bwref.torch import BatchWhitening, PatchWhitening, Whitening, freeze
from tests.support import fitted_oracle as reference
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def x(rng):
    """Images with a large mean, which are exact in float16."""
    images = np.round(4 * reference.pictures(rng, (12, 11, 12, 3))) + 1000
    return torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2)


def whitened(x, stride=1):
    images = x.permute(0, 2, 3, 1).numpy()
    y = reference.whiten_patches(images, images, 2, stride)
    return torch.tensor(y, dtype=torch.float32).permute(0, 3, 1, 2)


def frozen(model, **options):
    """After a round trip through a pickle that does not need this package."""
    saved = pickle.dumps(freeze(model, **options))
    assert b"bwref" not in saved
    return pickle.loads(saved)


def convolutions(model):
    return sum(isinstance(each, nn.Conv2d) for each in model.modules())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int16])
def test_patches_alone(x, dtype):
    y = frozen(PatchWhitening(3, 2).adapt(x), data=x)(x.to(dtype))
    assert y.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert_close(y, whitened(x), 1e-3 if dtype == torch.float16 else 1e-5)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"kernel_size": 1, "padding": "same"}, 1),
        ({"kernel_size": (2, 3), "stride": (2, 1), "dilation": (1, 2), "bias": False}, 1),
        ({"kernel_size": 1, "padding": 1}, 2),
        ({"kernel_size": 3, "padding": "same"}, 2),
        ({"kernel_size": 1, "groups": 2}, 2),
    ],
)
def test_patches_merge_where_that_is_exact(x, settings, count):
    conv = nn.Conv2d(12, 4, **settings).requires_grad_(False)
    new = frozen(nn.Sequential(PatchWhitening(3, 2, 2).adapt(x), conv), data=x)
    assert convolutions(new) == count
    assert_close(new(x), conv(whitened(x, 2)), 1e-5)


@pytest.mark.parametrize(("side", "count"), [(1, 1), (2, 2)])
def test_padded_patches(x, side, count):
    conv = nn.Conv2d(18, 4, side).requires_grad_(False)
    new = frozen(nn.Sequential(PatchWhitening(3, (3, 2), 2, (1, 2)).adapt(x), conv), data=x)
    images = x.permute(0, 2, 3, 1).numpy()
    y = reference.whiten_patches(images, images, (3, 2), 2, margins=((1, 1), (2, 2)))
    assert convolutions(new) == count
    assert_close(new(x), conv(torch.tensor(y).float().permute(0, 3, 1, 2)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [3, 200])
def test_a_frozen_transform_keeps_its_digits_under_autocast(rng, dtype, rows):
    prices = np.float32(3e5 * rng.normal(size=(rows, 1)) + 1e3 * rng.normal(size=(rows, 4)))
    new = frozen(Whitening(bwref.fit_whitening(prices, epsilon=1e5)))
    with torch.autocast("cpu", dtype):
        y = new(torch.tensor(prices))
    assert_close(y, reference.whiten(prices, np.float64(prices), "zca", epsilon=1e5), 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frozen_default_patches_bear_autocast(x, dtype):
    new = frozen(PatchWhitening(3, 2).adapt(x))
    with torch.autocast("cpu", dtype):
        assert_close(new(x), whitened(x), 2e-2)


class Stem(nn.Module):
    def __init__(self, x, skips):
        super().__init__()
        self.patches, self.skips = PatchWhitening(3, 2).adapt(x), skips
        self.conv, self.norm = nn.Conv2d(12, 12, 1), BatchWhitening(12)

    def forward(self, x):
        y = self.norm(self.conv(patches := self.patches(x)))
        return y + patches if self.skips else y


@pytest.mark.parametrize("skips", [False, True])
def test_a_norm_behind_and_a_second_reader(x, skips):
    model = Stem(x, skips).requires_grad_(False)
    model(x)
    new, expected = freeze(model), model.eval()(x)
    assert convolutions(new) == 1 + skips
    assert_close(new(x), expected, 1e-5)
    assert type(freeze(model, to="batch_norm").patches) is PatchWhitening


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("method", ["zca", "zca-cor", "cholesky"])
def test_a_transform_of_inner_axes(rng, method, rows):
    x = np.float32(reference.skewed(rng, rows, 6) + 1000)
    inputs = torch.tensor(x).reshape(-1, 2, 2, 3).movedim(1, -1)
    module = Whitening(bwref.fit_whitening(inputs, method, axis=(1, 2), epsilon=0.1))
    y = frozen(nn.Sequential(module))(inputs).movedim(-1, 1).reshape(x.shape)
    assert_close(y, reference.whiten(np.float64(x), np.float64(x), method, epsilon=0.1), 1e-5)


def test_long_integers_keep_their_digits(rng):
    offsets = rng.integers(100, size=(50, 2))
    times = torch.tensor(offsets + 1_700_000_000)
    y = frozen(Whitening(bwref.fit_whitening(times)))(times)
    assert_close(y, reference.whiten(offsets, offsets, "zca"), 1e-5)


def test_refusals(x):
    with pytest.raises(ValueError, match="no statistics yet"):
        freeze(module := PatchWhitening(3, 2))
    module.adapt(x).register_forward_hook(lambda module, inputs, y: 2 * y)
    with pytest.raises(ValueError, match="it has hooks"):
        freeze(module)
