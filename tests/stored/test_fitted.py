"""Fitted transforms that earlier releases pickled or saved."""

import pickle

import numpy as np
import pytest

from bwref import WhiteningTransform
from tests.support.oracle import DATA, assert_close

FOLDER = DATA / "fitted"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
NEW = EXPECTED["new"].astype(np.float64)


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["zca", "pca", "low_rank"])
def test_a_stored_transform_opens(name):
    assert_close(load("transforms")[name].apply(NEW), EXPECTED[name], 1e-9)


@pytest.mark.parametrize("name", ["dense", "low_rank", "product"])
def test_a_saved_transform_opens(name):
    transform = WhiteningTransform.load(DATA / "saved" / f"{name}.npz")
    with np.load(DATA / "saved" / "expected.npz") as file:
        # In "product", the scales of the features differ by 1e8.
        assert_close(transform.apply(file[f"{name}_x"]), file[f"{name}_y"], 1e-7)
        assert_close(transform.invert(file[f"{name}_y"]), file[f"{name}_x"], 1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stored_whitener_opens_and_goes_on_fitting():
    whitener = load("whitener")
    assert_close(whitener.transform(NEW), EXPECTED["shrunk"], 1e-9)
    whitener.partial_fit(EXPECTED["more"])
    assert_close(whitener.transform(NEW), EXPECTED["resumed"], 1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", ["transforms", "whitener"])
def test_a_later_release_opens_them_too(name, monkeypatch):
    for module in ("_fitted.storing", "sklearn"):
        monkeypatch.setattr(f"bwref.{module}.FORMAT", 3)
    stored = load(name)
    y = stored["zca"].apply(NEW) if name == "transforms" else stored.transform(NEW)
    assert_close(y, EXPECTED["zca" if name == "transforms" else "shrunk"], 1e-9)


@pytest.mark.parametrize(
    ("version", "message"), [(99, "format 99.*Upgrade"), (0, "damaged"), (None, "damaged")]
)
def test_an_unknown_format_is_refused(version, message):
    transform = load("transforms")["zca"]
    with pytest.raises(ValueError, match=message):
        transform.__setstate__({**transform.__getstate__(), "format": version})
