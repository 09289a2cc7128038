"""`bwkeras reproduce` and the recipes that train nothing, at settings small enough for a test."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bwkeras._cli.main import main
from bwkeras._experiments.catalog import RECIPE_NAMES
from bwkeras._experiments.recipes import RECIPES

SND = {"examples": 4000, "num_batches": 30, "num_samples": 6, "batch_size": 512}
SMALL = {
    "figure1": {},
    "figure2": {**SND, "dimensions": [16, 48], "batch_sizes": [256, 1024], "dimension": 16},
    "figure4": {**SND, "dimension": 64, "group_sizes": [4, 32, 64], "num_batches": 10},
    "variance-shift": {"widths": [2, 32], "means": [0.0, 1.0], "samples": 200_000},
}


def figure1(numbers):
    clouds = {name: np.array(outputs) for name, outputs in numbers["outputs"].items()}
    assert all(cloud.shape == (100, 2) for cloud in clouds.values())
    snd = numbers["snd"]
    assert snd["BN"] < snd["ZCA"] < snd["CD"] < snd["PCA"]  # the paper's order
    return [True] * 3


def figure2(numbers):
    bn, pca, zca, cd = (np.array(numbers["by_dimension"]["snd"][m]) for m in METHODS)
    larger = numbers["by_batch_size"]["snd"]
    assert np.all((bn < zca) & (zca < cd) & (cd < pca))
    assert all(wide > narrow for narrow, wide in (pca, zca, cd))
    assert all(larger[m][1] < larger[m][0] for m in ("ZCA", "CD"))
    return [*[True] * 5, max(larger["PCA"]) <= 1.25 * min(larger["PCA"])]


def figure4(numbers):
    snd = numbers["by_group_size"]["snd"]
    conditions = [max(s) / min(s) for name, s in numbers["spectra"].items() if name != "BN"]
    assert all(snd[m] == sorted(snd[m]) for m in ("ZCA", "CD"))
    assert conditions == sorted(conditions, reverse=True)
    assert all(np.greater(snd["PCA"], snd[m]).all() for m in ("BN", "ZCA", "CD"))
    return [*[True] * 3, max(snd["PCA"]) <= 1.25 * min(snd["PCA"]), snd["ItN5"][1] < snd["BN"][1]]


def variance_shift(numbers):
    keep, mean = np.array(numbers["direct"]["values"]), np.array(numbers["means"])[:, None]
    expected = 1 / ((mean**2 + 1) / keep - mean**2)
    np.testing.assert_allclose(numbers["direct"]["simulated"], expected, rtol=0.03)
    return [True] * 4


# What each claim must come to, worked out from the saved numbers without the recipe's own code.
VERDICTS = dict(zip(SMALL, [figure1, figure2, figure4, variance_shift], strict=True))
METHODS = ("BN", "PCA", "ZCA", "CD")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in SMALL:
        recipe = RECIPES[name]
        monkeypatch.setitem(RECIPES, name, replace(recipe, settings=recipe.settings | SMALL[name]))


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.slow
def test_recipe_writes_its_numbers_figure_and_claims(capsys, name):
    assert main(["reproduce", name]) == 0
    document = json.loads(Path(f"runs/{name}/{name}.json").read_text(), parse_constant=pytest.fail)
    with Image.open(f"runs/{name}/{name}.png") as image:
        assert image.width > image.height
    printed = capsys.readouterr().out
    assert [claim["holds"] for claim in document["claims"]] == VERDICTS[name](document["numbers"])
    for claim in document["claims"]:
        verdict = {True: "holds", False: "fails", None: "unsettled"}[claim["holds"]]
        assert f"{verdict}: {claim['statement']}" in printed


def test_claims_follow_the_numbers():
    def verdicts(error=0.1, **curves):
        errors = dict.fromkeys(curves, (error, error))
        sweep = {"by": "x", "values": [1, 2], "snd": curves, "standard_error": errors}
        return [
            c.holds
            for c in RECIPES["figure2"].claims({"by_dimension": sweep, "by_batch_size": sweep})
        ]

    assert verdicts(BN=[1, 2], ZCA=[2, 3], CD=[3, 4], PCA=[9, 10]) == [1, 1, 1, 1, 0, 1]
    assert verdicts(0.4, BN=[1, 2], ZCA=[2, 3], CD=[3, 4], PCA=[9, 10]) == [1, *[None] * 4, 1]
    assert verdicts(BN=[1, 5], ZCA=[4, 3], CD=[5, 2], PCA=[9, 4]) == [0, 0, 0, 0, 1, 0]


@pytest.mark.slow
def test_the_seed_decides_the_numbers():
    for folder, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        assert main(["reproduce", "figure1", "--seed", seed, "--out", folder]) == 0
    a, b, c = (json.loads(Path(name, "figure1.json").read_text())["numbers"] for name in "abc")
    assert a == b != c
    assert main(["reproduce", "figure1", "--out", "a"]) == 1


def test_list_and_bad_names(capsys):
    assert tuple(RECIPES) == RECIPE_NAMES
    assert main(["reproduce", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(RECIPES)
    assert (main(["reproduce"]), main(["reproduce", "figure0"])) == (1, 2)
    assert all("figure1, figure2" in line for line in capsys.readouterr().err.splitlines())
    assert not Path("runs").exists()
