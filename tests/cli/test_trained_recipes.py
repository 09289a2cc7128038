"""The recipes that train: each for a few steps, and their claims on made-up results."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bwkeras._cli.main import main
from bwkeras._experiments.recipes import RECIPES
from bwkeras._experiments.training import runs

TRAINED = [name for name, recipe in RECIPES.items() if recipe.paper is not None]
GAN = "image_size=8 batch_size=16"
TRIALS = {
    "figure3": "width=8 group_size=4 batch_size=64",
    "figure5 figure6": "widths=[8] batch_sizes=[32]",
    "figure7": "image_size=8 batch_size=32",
    "table2": "image_size=8 batch_size=64",
    "table3": "image_size=8 batch_size=64",
    "figure8 figure9 table4": f"{GAN} width=8 learning_rates=[0.001] adams=[[0.5,0.9,2]]",
    "table5": f"{GAN} dcgan_width=8 resnet_generator_batch_size=16",
    "conditional": f"{GAN} width=8",
}
# Building a network takes seconds, so these train one run of their plan; the rest are made up.
ONE_RUN = {
    "figure3": "ZCA-4",
    "figure7": "CD",
    "table2": "ZCA-8 C",
    "table3": "ItN B, cosine",
    "figure8 figure9 table4": "ZCA-C, Adam(0.001, 0.5, 0.9), n_dis 2",
    "table5": "ResNet CD",
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (8, 8)).save("samples.png")  # of every made-up run


def document(name):
    return json.loads(Path("out", f"{name}.json").read_text(), parse_constant=pytest.fail)


def made_up(settings, quality):
    """A result that is the better, the higher `quality` is, and a little better by Σ than by G."""
    epoch = {"train_error": 1 - quality, "test_accuracy": 0.5 + quality / 2}
    epoch["test_accuracy_by_g"] = epoch["test_accuracy"] - 0.01
    scores = {"fid": 1 / quality, "fid_by_g": 1.1 / quality, "inception_score": 6 + quality}
    diverged = 1 if np.isnan(quality) else None
    result = {"settings": settings, "diverged_in_epoch": diverged, "folder": "."}
    if diverged:
        return result | {"status": "diverged", "epochs": []}
    return result | {"status": "finished", "epochs": [epoch], **scores}


def pretend(monkeypatch, quality):
    for name in ("train_gan", "train_classifier"):
        monkeypatch.setattr(
            runs, name, lambda _, run, label: made_up(run, quality(label, run["seed"]))
        )


def test_every_recipe_has_a_trial():
    assert sorted(" ".join(TRIALS).split()) == sorted(TRAINED)


@pytest.mark.parametrize("names", TRIALS)
@pytest.mark.slow
def test_a_few_steps(names, capsys, monkeypatch):
    if chosen := ONE_RUN.get(names):
        for name in ("train_gan", "train_classifier"):
            monkeypatch.setattr(runs, name, only(getattr(runs, name), chosen))
    flags = f"--data digits --steps 2 --out out --set {TRIALS[names]}"
    assert main(f"reproduce {names} {flags}".split()) == 0
    printed = capsys.readouterr().out
    assert list(Path("runs/trained").glob("*-*-seed0-*/model.keras"))
    for name in names.split():
        saved = document(name)
        assert all(run["status"] == "finished" for [run] in saved["numbers"]["runs"].values())
        assert all(claim["statement"] in printed for claim in saved["claims"])
        assert ("not comparable" in printed) == ("features" in saved["settings"])
        with Image.open(f"out/{name}.png") as image:
            assert image.width > image.height


def only(train, chosen):
    def some(workspace, run, label):
        return train(workspace, run, label) if label == f"{chosen}, seed 0" else made_up(run, 0.5)

    return some


@pytest.mark.parametrize(
    ("seed_effect", "verdicts"), [(0.001, [True, False, True]), (0.06, [True, False, None])]
)
def test_a_difference_within_the_seeds_settles_nothing(monkeypatch, seed_effect, verdicts):
    levels = {"PCA": 0.1, "CD": 0.4, "BN": 0.5, "ZCA": 0.7, "ZCA-16": 0.8, "CD-16": 0.55}
    pretend(
        monkeypatch, lambda label, seed: levels.get(label.split(",")[0], 0.1) + seed_effect * seed
    )
    assert main(["reproduce", "figure3", "--data", "digits", "--out", "out"]) == 0
    assert [claim["holds"] for claim in document("figure3")["claims"]] == verdicts


@pytest.fixture
def diverging(monkeypatch):
    """ZCA, ResNet-50's ItN C and conditional coloring diverge, and all other runs are equal."""

    def quality(label, seed):
        # Only the second seed diverges, since one of two is enough.
        diverges = seed == 1 and any(word in label for word in ("ZCA", "ItN C", "Conditional"))
        return np.nan if diverges else 0.5

    pretend(monkeypatch, quality)


def measured(name, seeds=2, test_examples=10**6):
    """The recipe's numbers, as if it had been tested on so many examples."""
    changes = {"data": "digits", "image_size": 8, "seeds": seeds, "steps": None}
    numbers = RECIPES[name].measure(RECIPES[name].settings | changes, 0)
    return numbers | {"test_examples": test_examples}


def verdicts_of(name, numbers):
    return [claim.holds for claim in RECIPES[name].claims(numbers)]


def test_one_seed_settles_nothing(monkeypatch):
    pretend(monkeypatch, lambda label, _: 0.9 if label.startswith("Conditional") else 0.1)
    assert [verdicts_of("conditional", measured("conditional", n)) for n in (1, 2)] == [
        [None],
        [True],
    ]


def test_a_difference_within_the_test_sets_error_settles_nothing(monkeypatch):
    """75% against 74% needs 2 √(2 × 0.745 × 0.255 / n) < 0.01, or n > 15,200."""
    pretend(monkeypatch, lambda *_: 0.5)
    found = [verdicts_of("figure5", measured("figure5", 2, n))[0] for n in (15_000, 15_400)]
    assert found == [None, True]


@pytest.mark.parametrize(("name", "best"), [("table3", "ItN C"), ("conditional", "Conditional")])
def test_poor_models_settle_nothing(monkeypatch, name, best):
    pretend(monkeypatch, lambda label, _: 0.09 if label.startswith(best) else 0.01)
    numbers = measured(name)
    for run in (run for seeds in numbers["runs"].values() for run in seeds):
        run["inception_score"] -= 3
    claims = RECIPES[name].claims(numbers)
    assert {(x.holds, x.evidence.split(";")[0]) for x in claims} == {
        (None, "the models are too poor to judge")
    }


def test_training_is_judged_by_its_whole_curve(monkeypatch):
    pretend(monkeypatch, lambda *_: 0.9)
    numbers = measured("figure3")
    for label, seeds in numbers["runs"].items():
        for run in seeds:
            errors = [0.1, 0.001 if "-16" in label else 0.01, 0]
            run["epochs"] = [run["epochs"][0] | {"train_error": error} for error in errors]
    claim = RECIPES["figure3"].claims(numbers)[-1]
    assert claim.holds
    assert "ZCA-16 0.22 ± 0.00, BN 0.46 ± 0.00" in claim.evidence  # the cube roots of 0.01 and 0.1


def verdict(name, opening):
    """The verdict, over two seeds, on the recipe's claim that starts with `opening`."""
    claims = RECIPES[name].claims(measured(name))
    [claim] = [each for each in claims if each.statement.startswith(opening)]
    return claim.holds


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.slow
def test_a_recipe_is_reported_though_its_runs_diverge(diverging, name):
    assert main(["reproduce", name, "--data", "digits", "--seeds", "2", "--out", "out"]) == 0
    saved = document(name)
    assert "diverged" in [second["status"] for _, second in saved["numbers"]["runs"].values()]
    assert saved["claims"] == [vars(claim) for claim in RECIPES[name].claims(saved["numbers"])]


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("figure3", "Of the full whitenings ZCA trains best"),
        ("figure3", "In groups, ZCA and CD train better"),
        ("figure5", "CD gains less from Σ than ZCA"),
        ("figure8", "CD-C is the least stable"),  # So ZCA in groups would have to be steadier.
        ("figure8", "In groups, ZCA beats CD"),
        ("table2", "At A, every method but PCA beats the baseline"),
        ("table2", "At A, ZCA and ItN beat CD"),
        ("table3", "With step decay, ItN beats the baseline"),
        ("table3", "With step decay, C beats B"),
        ("table3", "With cosine decay, ItN beats the baseline"),
        ("table3", "With cosine decay, C beats B"),
        ("conditional", "Labels and conditional coloring raise"),
    ],
)
def test_a_claim_that_favours_a_diverged_run_fails(diverging, name, claim):
    assert verdict(name, claim) is False


def test_a_finished_run_beats_a_diverged_one(diverging):
    assert verdict("figure3", "BN trains better than full ZCA") is True


@pytest.mark.parametrize(
    ("name", "claim"),
    [("figure5", "Estimating Σ"), ("figure9", "Σ consistently"), ("table2", "Σ is better")],
)
def test_the_covariance_does_not_win_everywhere_if_a_run_diverged(diverging, name, claim):
    """Every finished run is better by Σ than by G, but a diverged run counts as a loss."""
    assert verdict(name, claim) is False


@pytest.mark.parametrize(
    ("name", "claim"),
    [("figure7", "ZCA in wide groups"), ("figure8", "Full ZCA"), ("table2", "At B and C, ZCA")],
)
def test_a_diverged_run_bears_out_a_claim_of_instability(diverging, name, claim):
    assert verdict(name, claim) is True


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("figure5", "ZCA gains more from Σ in wide layers"),  # Both sides are runs of ZCA.
        ("figure6", "G has a larger δ"),  # No run has recorded a diversity.
        ("figure6", "G has a larger normalized δ"),
        ("figure9", "Σ is more stable than G"),  # Both sides are means that include ZCA.
    ],
)
def test_a_claim_with_no_number_on_either_side_is_unsettled(diverging, name, claim):
    assert verdict(name, claim) is None


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("figure7", "CD trains worse in full"),
        ("figure7", "ItN trains best"),
        ("figure8", "Coloring is less stable"),
        ("table2", "CD is worse at C"),
        ("table2", "ItN gains from A to B"),
        ("table4", "CD-C has the best FID"),
        ("table4", "Coloring improves every whitening"),
        ("table5", "ItN has the best FID"),
        ("table5", "CD has the best Inception Score"),
    ],
)
def test_equal_runs_settle_nothing_though_others_diverge(diverging, name, claim):
    """Each claim compares two equal runs, and none needs a diverged run to beat a finished one."""
    assert verdict(name, claim) is None


def test_pca_fails_if_it_gains_nothing_after_the_first_epoch(diverging):
    """A made-up run has only one epoch."""
    assert verdict("figure7", "PCA fails") is True


@pytest.mark.parametrize(
    ("name", "best_first", "forwards", "backwards"),
    [
        ("figure7", "ItN|CD-16|CD", [True, False, True, True], [True, False, False, False]),
        (
            "table2",
            "ItN-32 C|ItN-32 B|CD-8 B|ItN-32 A|ZCA-8 A|CD-8 A|Baseline",
            [True, True, True, True, False, True],
            [False, False, False, False, False, True],
        ),
        ("table3", "ItN C|ItN B", [True] * 4, [False] * 4),
        ("table4", "CD-C|ItN-C|ZCA-g-C", [True, True], [False, False]),
        ("table5", "DCGAN ItN|ResNet ItN", [True, False], [False, None]),
        ("conditional", "Conditional coloring", [True], [False]),
    ],
)
def test_claims_follow_the_ranking(monkeypatch, name, best_first, forwards, backwards):
    """The runs named lead the others in that order, and then trail them."""
    lead = {label: 0.4 - 0.05 * place for place, label in enumerate(best_first.split("|"))}
    for sign, expected in ((1, forwards), (-1, backwards)):
        pretend(monkeypatch, lambda x, _, sign=sign: 0.5 + sign * lead.get(x.split(",")[0], 0))
        assert verdicts_of(name, measured(name)) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("figure3 --set depth=2", "depth is not a setting"),
        ("figure3 --set epochs=0", "epochs must be an integer from 1"),
        ("figure3 --set epochs", "is not NAME=VALUE"),
        ("figure5 --set widths=8", "widths must be a list"),
        ("figure1 --data digits", "data is not a setting"),
        ("figure3 --data digits --set batch_size=5000", "lower the batch size"),
        ("table5 --data digits --set image_size=12", "multiple of 8"),
        ("table2 --scale paper", "needs --data"),
        ("table2 --scale paper --data digits", "is not a folder"),
    ],
)
def test_mistakes_get_one_line(flags, message, capsys):
    assert main(f"reproduce {flags}".split())
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
