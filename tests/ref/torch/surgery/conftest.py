import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_strict():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "A batch of")
        warnings.filterwarnings("ignore", "The frozen model has")
        # Matplotlib 3.8 calls pyparsing by old names.
        warnings.filterwarnings(
            "ignore", ".* deprecated", DeprecationWarning, "matplotlib|pyparsing"
        )
        yield


@pytest.fixture
def x():
    return torch.randn(40, 3, 6, 6) + 1
