"""A copy that differs from its model is refused, by the first layer that differs."""

import math

import numpy as np
import pytest

from bwref._tools.checking import Counterpart
from tests.ref.tools.chain import Chain, ChainReference

pytestmark = pytest.mark.filterwarnings("error")


def same(x):
    return x


def check(olds, news, *, dtype="float32", gain=None, offset=0):
    old, new = (Chain(**dict(zip("abcd", layers, strict=False))) for layers in (olds, news))
    counterparts = {new.layers[name]: Counterpart(x, gain) for name, x in old.layers.items()}
    x = (offset + np.linspace(-1, 1, 8)).astype(dtype)
    ChainReference(old, x).require_same(new, counterparts)


@pytest.mark.parametrize(
    ("dtype", "allowed", "refused"), [("float32", 9e-4, 1.1e-3), ("float16", 3e-3, 5e-3)]
)
def test_the_tolerance_is_a_thousandth_or_a_few_roundings(dtype, allowed, refused):
    check([same], [lambda x: x * (1 + allowed)], dtype=dtype)
    with pytest.raises(ValueError, match=r"first differs at the layer 'a' \(Layer\), by 0.00"):
        check([same], [lambda x: x * (1 + refused)], dtype=dtype)


def test_the_first_layer_is_named_though_the_difference_never_reaches_the_output():
    with pytest.raises(ValueError, match=r"at the layer 'b'.*check=False"):
        check([same, same, same, np.zeros_like], [same, np.negative, np.negative, np.zeros_like])


def test_the_roundings_of_replacements_do_not_add_up():
    check([same] * 4, [lambda x: x * 1.0009] * 4, gain=0)


def test_a_replacement_may_magnify_the_rounding_of_a_large_input():
    layers = [lambda x: x - 1e4], [lambda x: x - 1e4 + 5e-3]
    check(*layers, offset=1e4, gain=1)
    with pytest.raises(ValueError, match="first differs"):
        check(*layers, offset=1e4, gain=0.1)


@pytest.mark.parametrize(
    ("new", "message"), [(lambda x: x * np.nan, "by inf"), (lambda x: x[:1], "another shape")]
)
def test_nan_and_another_shape_are_differences(new, message):
    with pytest.raises(ValueError, match=message):
        check([same], [new])


def test_what_is_meant_to_change_or_was_nan_already_is_not():
    check([same, np.exp], [np.negative, np.exp], gain=math.inf)
    check([lambda x: np.where(x > 0, x, np.nan)], [np.abs], gain=0)


def test_a_random_layer_is_reported_as_not_checked(rng):
    def noisy(x):
        return x + rng.normal()

    with pytest.warns(UserWarning, match="copies of 'a' were not checked"):
        check([noisy, np.exp], [noisy, np.exp])
