"""A pytest plugin with what the examples in docstrings assume."""

import sys

import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="session")
def _modules_in_doctests(doctest_namespace):
    doctest_namespace.update(np=np, keras=sys.modules.get("keras"))
