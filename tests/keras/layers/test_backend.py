"""The active backend offers what the step asks of it."""

import keras
import pytest

from bwkeras._backends import Backend, backend
from bwref._passes import select
from bwref.internal import namespace_of
from tests.support import passes_contract
from tests.support.harness import BACKEND


def test_the_protocol_is_met():
    names = [name for name in vars(Backend) if name[0] != "_"]
    assert names
    assert [name for name in names if not hasattr(backend, name)] == []


# Eagerly, JAX compiles each operation of each shape, so it gets one case for each kind of piece.
@pytest.mark.parametrize("case", passes_contract.CASES[1 :: 3 if BACKEND == "jax" else 1], ids=str)
def test_the_passes(case):
    passes_contract.check(select, namespace_of, keras.ops.convert_to_tensor, case)
