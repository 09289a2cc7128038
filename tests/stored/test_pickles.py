"""Objects and functions that earlier releases pickled."""

import importlib
import inspect
import io
import json
import pickle
import pickletools
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bwkeras
import bwref
from bwref.sklearn import Whitener
from tests.support import oracle
from tests.support.oracle import DATA, assert_close

FOLDER = DATA / "pickles"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
X, MORE = EXPECTED["x"], EXPECTED["more"]


def load(name):
    """These files also hold functions, so they open by the changelog's upgrade step."""
    changelog = (Path(__file__).parents[2] / "docs/changelog.md").read_text("utf-8")
    names = {}
    exec(re.search(r"```python\n(import pickle.*?)```", changelog, re.S)[1], names)
    return names["Unpickler"](io.BytesIO((FOLDER / f"{name}.pickle").read_bytes())).load()


@pytest.mark.parametrize("name", ["bwref", "bwkeras"])
def test_every_class_in_them_is_found_without_that_step(name):
    class OnlyClasses(pickle.Unpickler):
        def find_class(self, module, name):
            public = getattr(bwref, name, None) or getattr(bwkeras, name, None)
            return public if inspect.isfunction(public) else super().find_class(module, name)

    stored = OnlyClasses(io.BytesIO((FOLDER / f"{name}.pickle").read_bytes())).load()
    assert stored.keys() == load(name).keys()


@pytest.fixture(params=["as stored", "pickled again"])
def core(request):
    return (
        load("bwref") if request.param == "as stored" else pickle.loads(pickle.dumps(load("bwref")))
    )


def test_each_is_of_the_public_class(core):
    assert all(value is getattr(bwref, name) for name, value in core.pop("functions").items())
    assert all(type(value) is getattr(bwref, name) for name, value in core.items())


def test_an_estimator_infers_and_goes_on_learning(core):
    estimator, state = core["RunningEstimator"], core["RunningState"]
    assert_close(estimator.whiten(state, MORE), EXPECTED["inferred"], 1e-12)
    assert_close(estimator.whiten(estimator.update(state, MORE), MORE), EXPECTED["resumed"], 1e-12)


def test_moments_and_diversity_take_in_more(core):
    both = np.vstack([X, MORE])
    merged = core["Moments"].merge(bwref.moments(MORE))
    assert_close(merged.covariance[0], oracle.covariance_of(both), 1e-12)
    assert_close(core["Diversity"].update(MORE[0]).deviation, both[: len(X) + 1].std(0), 1e-12)


def test_results_keep_their_fields(core):
    disturbance = core["Disturbance"]
    scalars = [disturbance.snd, disturbance.standard_error, disturbance.scale]
    np.testing.assert_array_equal(scalars, EXPECTED["snd"])
    for name in ("per_sample", "outputs", "probes"):
        np.testing.assert_array_equal(getattr(disturbance, name), EXPECTED[name])
    assert core["Variances"]._asdict() == {"train": 3.0, "test": 1.0}


def test_a_report_shows_and_saves_as_it_did():
    report = load("bwkeras")["Report"]
    assert type(report) is bwkeras.Report
    stored = json.loads((FOLDER / "report.json").read_bytes())
    assert json.loads(report.to_json()) == {**stored, "version": "0.1.0"}
    assert f"{report}\n" == (FOLDER / "report.txt").read_text("utf-8")


def test_a_scorer_gives_its_scores_again():
    stored = load("bwkeras")
    np.testing.assert_array_equal(stored["Scores"], EXPECTED["scores"])
    scores = stored["Scorer"](MORE.reshape(-1, 5, 1, 1), splits=2)
    assert scores == pytest.approx(stored["Scores"], rel=1e-5)
    assert all(value is getattr(bwkeras, name) for name, value in stored["functions"].items())


def modules_in(value):
    words = {str(word) for _, word, _ in pickletools.genops(pickle.dumps(value))}
    return {word for word in words if word.startswith(("bwref", "bwkeras"))}


def assert_public(value):
    assert (modules := modules_in(value))
    assert [name for name in modules if "._" in name] == []


def test_a_new_pickle_names_no_private_module():
    x = np.eye(4, 2)
    assert_public([load("bwref"), load("bwkeras"), bwref.fit_whitening(x), Whitener().fit(x)])
    assert_public(layer := bwkeras.layers.Uout(0.25))
    assert pickle.loads(pickle.dumps(layer)).beta == 0.25


PACKAGES = [
    *("bwref", "bwref.torch", "bwref.sklearn"),
    *["bwref.flax"] * (sys.version_info >= (3, 11)),  # Flax needs that.
    *("bwkeras", "bwkeras.layers", "bwkeras.models", "bwkeras.scores", "bwkeras.callbacks"),
]


@pytest.mark.parametrize("name", PACKAGES)
def test_every_public_name_has_its_source_and_a_public_pickle(name):
    package = importlib.import_module(name)
    for value in (getattr(package, each) for each in package.__all__):
        if isinstance(value, type):
            assert f"class {value.__name__}" in inspect.getsource(value)
        if not inspect.ismodule(value):
            assert_public(value)


@pytest.mark.slow
def test_a_new_process_finds_the_classes_that_a_pickle_names():
    classes = [bwref.Moments, bwref.Report, bwkeras.layers.Uout, bwkeras.models.GAN]
    program = "import pickle, sys; print(*(x.__name__ for x in pickle.load(sys.stdin.buffer)))"
    names = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(classes))
    assert names.split() == [b"Moments", b"Report", b"Uout", b"GAN"]


@pytest.mark.parametrize(
    "name",
    [
        *(f"bwkeras:{each}" for each in ("Best", "Run", "Candidate", "Suggestion", "LayerReport")),
        *("bwref._tools.comparison.result:Comparison", "bwref._tools.comparison.runs:Best"),
        *("bwref._tools.diagnosis.report:Report", "bwref._tools.diagnosis.findings:LayerReport"),
        "bwref._tools.diagnosis.advice:Candidate",
    ],
)
def test_the_names_in_results_that_version_0_2_pickled_still_resolve(name):
    """Without Keras, that version left the private modules in them."""
    assert pkgutil.resolve_name(name).__name__ == name.partition(":")[2]


@pytest.mark.parametrize("name", ["Report", "Comparison"])
def test_a_result_pickles_with_all_that_is_inside_it(name):
    stored = pickle.loads((FOLDER / "comparison.pickle").read_bytes())
    result = load("bwkeras")[name] if name == "Report" else stored
    assert_public(result)
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()
