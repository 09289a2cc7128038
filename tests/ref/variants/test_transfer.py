"""`transfer` is right whatever the units of the features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bwref
from tests.support import oracle
from tests.support.fitted_oracle import power, units
from tests.support.oracle import assert_close, covariance_of

FORMS = {
    "float64": (np.float64, bwref.transfer, 1e-11),
    "float32": (np.float32, bwref.transfer, 1e-4),
    "jax": (jnp.asarray, jax.jit(bwref.transfer), 1e-4),
}


def definition(content, style):
    content, style = np.float64(content), np.float64(style)
    return (content - content.mean(0)) @ power(content, -0.5) @ power(style, 0.5) + style.mean(0)


@pytest.mark.parametrize("form", FORMS)
def test_rescaled_features(rng, form):
    convert, transfer, tolerance = FORMS[form]
    listed = [[1e7, 10, 1, 0.1, 0.1], [3e4, 12, 1, 0.3, 1]]
    drawn = [(units(rng, 5), units(rng, 5)) for _ in range(10)]
    for own, scales in [*zip(listed, listed, strict=True), *drawn]:
        content, style = (convert(oracle.correlated(rng, (200, 5)) * s) for s in (own, scales))
        y, expected = np.float64(transfer(content, style)), definition(content, style)
        assert_close(y / scales, expected / scales, tolerance)
        assert_close(
            np.float64(transfer(content, content)) / own, content / np.array(own), tolerance
        )


def test_scales_too_far_apart_to_pair_still_give_the_styles_covariance(rng):
    scales = np.geomspace(1e-10, 1e10, 6)
    content, style = (oracle.correlated(rng, (200, 6)) * scales for _ in range(2))
    y = bwref.transfer(content, style)
    assert_close(covariance_of(y / scales), covariance_of(style / scales), 1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 1e-4)])
def test_gradients_of_rescaled_features(rng, dtype, tolerance):
    both, dy, scales = oracle.correlated(rng, (2, 50, 5)), rng.normal(size=(50, 5)), units(rng, 5)
    leaf, factors = torch.tensor(both, dtype=dtype, requires_grad=True), torch.tensor(scales)
    (bwref.transfer(*leaf * factors.to(dtype)) / factors).backward(torch.tensor(dy))
    oracle.assert_gradient(
        leaf.grad, lambda x: np.sum(dy * definition(*x * scales) / scales), both, tolerance
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_feature_of_mere_rounding_counts_as_constant(rng, dtype):
    content, style = dtype(oracle.correlated(rng, (2, 50, 3)) * [1e4, 1e-4, 1])
    content[:, 2] = 1e9
    expected = bwref.transfer(content, style)
    content[::2, 2] = np.nextafter(content[0, 2], dtype(2e9))
    assert_close(bwref.transfer(content, style) / style.std(0), expected / style.std(0), 1e-5)


def test_a_repeated_feature_leaves_the_small_ones_whole(rng):
    x = np.float32(oracle.correlated(rng, (200, 4))[:, [0, 0, 1, 2, 3]] * [1e8, 3e7, 1, 2, 1e3])
    assert_close(bwref.transfer(x, x) / x.std(0), x / x.std(0), 1e-3)
