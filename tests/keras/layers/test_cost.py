"""The costs that can be counted rather than timed."""

import math

import pytest

from tests.benchmarks.contenders import Case, engine
from tests.support.oracle import DEFAULT, TRACED_METHODS


@pytest.mark.parametrize(
    ("method", "case"),
    [
        *((method, Case((8, 32, 32, 8), 4)) for method in TRACED_METHODS),
        (DEFAULT, Case((8, 32, 32, 70), 16)),
        (DEFAULT, Case((8, 70, 32, 32), 16, axis=1)),
    ],
    ids=str,
)
def test_one_activation_sized_tensor_is_saved(method, case):
    saved = engine.saved_entries(case.layer(method), case.tensor(0))
    assert 1 <= saved / math.prod(case.shape) < 1.2
