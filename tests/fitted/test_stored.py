"""Never rewrite these files: a change that breaks them would break users' files too."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

from tests.oracle import assert_close

FOLDER = Path(__file__).parent.parent / "data" / "fitted"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
NEW = EXPECTED["new"].astype(np.float64)


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["zca", "pca", "low_rank"])
def test_a_stored_transform_opens(name):
    assert_close(load("transforms")[name].apply(NEW), EXPECTED[name], 1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stored_whitener_opens_and_goes_on_fitting():
    whitener = load("whitener")
    assert_close(whitener.transform(NEW), EXPECTED["shrunk"], 1e-9)
    whitener.partial_fit(EXPECTED["more"])
    assert_close(whitener.transform(NEW), EXPECTED["resumed"], 1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["transforms", "whitener"])
def test_a_new_pickle_names_no_private_module(name):
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(load(name))) if word}
    assert {word for word in words if str(word).startswith("bwref")} <= {"bwref", "bwref.sklearn"}
