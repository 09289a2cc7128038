import gc
import os
import random
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

collect_ignore = ["support"]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=1000)
settings.load_profile("seeded")


# The frameworks bring millions of objects, and searching them for cycles is a good part of a trace.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    if "triton" in sys.modules:
        gc.unfreeze()  # Or it reports its frozen objects as leaks.


def pytest_addoption(parser):
    parser.addoption("--redraw", action="store_true", help="replace the tutorials' pictures")
    parser.addoption("--models", type=int, help="how many random models to convert and freeze")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _seeded():
    """The frameworks' initial weights. Keras draws its seeds from Python's generator."""
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
