"""`bwkeras reproduce` and the recipes that train nothing, at settings small enough for a test."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from bwkeras.experiments.cli import main
from bwkeras.experiments.recipes import RECIPES

SND = {"examples": 4000, "num_batches": 30, "num_samples": 6, "batch_size": 512}
SMALL = {
    "figure1": {},
    "figure2": {**SND, "dimensions": [4, 16], "batch_sizes": [256, 1024], "dimension": 16},
    "figure4": {**SND, "dimension": 64, "group_sizes": [4, 32, 64], "num_batches": 10},
    "variance-shift": {"widths": [2, 32], "means": [0.0, 1.0], "samples": 200_000},
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in SMALL:
        recipe = RECIPES[name]
        monkeypatch.setitem(RECIPES, name, replace(recipe, settings=recipe.settings | SMALL[name]))


@pytest.mark.parametrize("name", SMALL)
def test_recipe_writes_its_numbers_figure_and_claims(capsys, name):
    assert main(["reproduce", name]) == 0
    document = json.loads(Path(f"runs/{name}/{name}.json").read_text(), parse_constant=pytest.fail)
    with Image.open(f"runs/{name}/{name}.png") as image:
        assert image.width > image.height
    printed = capsys.readouterr().out
    assert document["claims"][0]["holds"]
    assert [vars(claim) for claim in RECIPES[name].claims(document["numbers"])] == document[
        "claims"
    ]
    for claim in document["claims"]:
        assert f"{'holds' if claim['holds'] else 'DOES NOT HOLD'}: {claim['statement']}" in printed


def test_claims_follow_the_numbers():
    def verdicts(**curves):
        sweep = {"by": "x", "values": [1, 2], "snd": curves}
        return [
            c.holds
            for c in RECIPES["figure2"].claims({"by_dimension": sweep, "by_batch_size": sweep})
        ]

    assert verdicts(BN=[1, 2], ZCA=[2, 3], CD=[3, 4], PCA=[9, 10]) == [1, 1, 1, 1, 0, 1]
    assert verdicts(BN=[1, 5], ZCA=[4, 3], CD=[5, 2], PCA=[9, 4]) == [0, 0, 0, 0, 1, 0]


def test_the_seed_decides_the_numbers():
    for folder, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        assert main(["reproduce", "figure1", "--seed", seed, "--out", folder]) == 0
    a, b, c = (json.loads(Path(name, "figure1.json").read_text())["numbers"] for name in "abc")
    assert a == b != c
    assert main(["reproduce", "figure1", "--out", "a"]) == 1


def test_list_and_bad_names(capsys):
    assert main(["reproduce", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(RECIPES)
    assert (main(["reproduce"]), main(["reproduce", "figure0"])) == (1, 2)
    assert all("figure1, figure2" in line for line in capsys.readouterr().err.splitlines())
    assert not Path("runs").exists()
