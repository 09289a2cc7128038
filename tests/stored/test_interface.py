"""The names that stored files hold, and those that the packages export."""

import json

import keras

import bwkeras.layers
import bwkeras.models  # noqa: F401 (Importing registers the classes.)
import bwref
from tests.support.oracle import DATA


def test_every_class_that_a_release_registered_still_is():
    released = json.loads((DATA / "interface-1.json").read_bytes())["registered"]
    assert set(released) <= set(keras.saving.get_custom_objects())


def test_bwref_exports_nothing_by_accident():
    # A submodule becomes an attribute once anything has imported it.
    submodules = {"sklearn", "torch", "flax", "internal"}
    assert {name for name in vars(bwref) if name[0] != "_"} - submodules == set(bwref.__all__)
