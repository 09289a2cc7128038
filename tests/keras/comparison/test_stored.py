"""A `Comparison` that version 0.1 pickled."""

import json
import pickle

import bwkeras
from tests.support.oracle import DATA

STORED = DATA / "pickles" / "comparison.pickle"


def test_it_shows_and_saves_as_it_did():
    result = pickle.loads(STORED.read_bytes())
    assert type(result) is bwkeras.Comparison
    stored = json.loads(STORED.with_suffix(".json").read_bytes())
    assert json.loads(result.to_json()) == {**stored, "version": "0.1.0"}
    assert f"{result}\n" == STORED.with_suffix(".txt").read_text("utf-8")
