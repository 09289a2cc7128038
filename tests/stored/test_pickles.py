"""Objects and functions that earlier releases pickled."""

import doctest
import inspect
import io
import json
import pickle
import pickletools
import re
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


def test_a_new_pickle_names_no_private_module():
    x = np.eye(4, 2)
    values = [load("bwref"), bwref.fit_whitening(x), Whitener().fit(x)]
    assert modules_in(values) == {"bwref", "bwref.sklearn"}


def test_nor_does_a_pickle_of_any_public_class_of_bwkeras():
    packages = (bwkeras, bwkeras.layers, bwkeras.models, bwkeras.scores, bwkeras.callbacks)
    for package in packages:
        for value in (getattr(package, name) for name in package.__all__):
            assert not isinstance(value, type) or modules_in(value) == {package.__name__}
    layer = bwkeras.layers.Uout(0.25)
    assert modules_in(layer) == {"bwkeras.layers"}
    assert pickle.loads(pickle.dumps(layer)).beta == 0.25


@pytest.mark.parametrize(("name", "variable"), [("Report", None), ("Comparison", "result")])
def test_nor_does_a_result_with_all_that_is_inside_it(name, variable):
    # Pytest collects no example from a class that names another module, so they run here.
    example = doctest.DocTestParser().get_doctest(getattr(bwkeras, name).__doc__, {}, name, None, 0)
    assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
    result = example.globs[variable] if variable else load("bwkeras")[name]
    assert modules_in(result) == {"bwkeras"}
    assert pickle.loads(pickle.dumps(result)).to_json() == result.to_json()
