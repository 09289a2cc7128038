"""The active backend offers what the step asks of it."""

import keras
import pytest

from bwkeras._backends import Backend, backend
from bwref._arrays.namespaces.protocols import Activations, Arithmetic, Framework, Standard
from bwref._passes import select
from tests.support import passes_contract
from tests.support.harness import BACKEND


def missing(value, *protocols):
    names = [name for protocol in protocols for name in vars(protocol) if name[0] != "_"]
    assert names
    return [name for name in names if not hasattr(value, name)]


def test_the_protocols_are_met():
    assert missing(backend, Backend) == []
    xp = backend.namespace(keras.ops.ones((2, 2)))
    assert missing(xp, Standard, Arithmetic, Activations, Framework) == []


# Eagerly, JAX compiles each operation of each shape, so it gets one case for each kind of piece.
@pytest.mark.parametrize("case", passes_contract.CASES[1 :: 3 if BACKEND == "jax" else 1], ids=str)
def test_the_passes(case):
    passes_contract.check(select, backend.namespace, keras.ops.convert_to_tensor, case)
