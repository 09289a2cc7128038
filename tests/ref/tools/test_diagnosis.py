"""The findings and the advice, on activations that are known."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy.linalg import block_diag

import bwref
from bwref._tools import diagnosis
from tests.ref.tools.chain import Chain, Dropout, Norm
from tests.support import oracle


@pytest.fixture
def x(rng):
    return oracle.with_spectrum(rng, 2048, np.geomspace(0.1, 10, 8)) + 1


def calibrated(x, *arguments, **settings):
    norm = Norm(x.shape[1], *arguments, **settings)
    norm.store(norm.measure(x, None))
    return norm


def diagnose(x, layers, batch_size=256, num_batches=4, name="chain"):
    chain = Chain(**layers)
    return diagnosis.diagnose(
        chain,
        chain.norms,
        lambda rows, with_dropout: chain.run(x[rows], with_dropout),
        name=name,
        total=len(x),
        batch_size=batch_size,
        num_batches=num_batches,
        rng=0,
        per_example=[],
    )


def test_conditioning_and_noise(x):
    x = np.hstack([x, x[:, :2]])
    (layer,) = diagnose(x, {"norm": calibrated(x, "zca")}, 128, 40).layers
    assert (layer.name, layer.features, layer.rank) == ("norm", 10, 8)
    assert (layer.samples, layer.samples_per_feature) == (128, 12.8)
    values = np.linalg.eigvalsh(oracle.covariance_of(x))
    assert layer.condition_before == pytest.approx(values[-1] / values[2], rel=0.1)
    assert 1 <= layer.condition_after < 1.15
    assert (layer.variance_shift, layer.mean_shift) == pytest.approx((1, 0), abs=0.03)
    assert layer.shift_cause is None

    measured = {(c.method, c.group_size): c.snd for c in layer.candidates}
    assert {size for _, size in measured} == {1, 4, 10}
    for method, size in [("bn", 1), ("zca", 4), ("itn-cor", 10), ("cholesky", 4)]:
        expected = bwref.snd(
            x,
            method,
            batch_size=128,
            group_size=size,
            epsilon=1e-3,
            rng=0,
            num_batches=40,
            shrinkage=None,
        )
        assert measured[method, size] == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "itn-cor", "group_size": 3}, {"method": "bn", "estimate": "whitening"}],
)
def test_dropout_before_a_norm_is_flagged_and_whitening_is_not_suggested(x, settings):
    (dropout := Dropout()).training = True
    (layer,) = diagnose(x, {"drop": dropout, "norm": calibrated(dropout(x), **settings)}).layers
    variance, noisy = x.var(axis=0), 2 * x.var(axis=0) + 1
    expected = np.sum(noisy / (noisy + variance)) / np.sum(variance / (noisy + variance))
    assert (layer.variance_shift, layer.dropout_shift) == pytest.approx([expected] * 2, rel=0.1)
    assert layer.shift_cause == "dropout"
    assert (layer.suggestion.method, "dropout" in layer.suggestion.reason) == ("bn", True)


def test_other_data_is_flagged_but_dropout_is_not_blamed(x):
    (layer,) = diagnose(2 * x, {"norm": calibrated(x), "drop": Dropout()}).layers
    assert (layer.variance_shift, layer.dropout_shift) == pytest.approx((4, 1), rel=0.05)
    assert layer.shift_cause == "statistics"


def test_a_stale_mean_is_measured_as_it_reaches_the_output(x):
    values, directions = np.linalg.eigh(oracle.covariance_of(x))
    # A step of one deviation, in the one of 8 directions that the data varies least in
    moved = x + np.sqrt(values[0]) * directions[:, 0]
    report = diagnose(moved, {"norm": calibrated(x, "zca")})
    (layer,) = report.layers
    assert (layer.mean_shift, layer.matrix_shift) == pytest.approx((8**-0.5, 0), abs=0.03)
    assert (layer.variance_shift < 1.05, layer.shift_cause) == (True, "statistics")
    assert "`recalibrate`" in str(report)
    assert diagnose(moved, {"norm": calibrated(x)}).layers[0].shift_cause is None


@pytest.mark.parametrize("estimate", ["covariance", "whitening"])
@pytest.mark.parametrize("method", ["zca", "pca", "cholesky", "itn-cor"])
def test_stale_correlations_are_flagged_and_fresh_ones_are_not(rng, x, method, estimate):
    unrelated = rng.permuted(x, axis=0)  # The same means and variances
    for seen, cause in ((unrelated, "statistics"), (x[:1024], None)):
        (layer,) = diagnose(x, {"norm": calibrated(seen, method, estimate=estimate)}).layers
        assert layer.shift_cause == cause


def test_suggestions_follow_the_batch_size_and_the_correlation(rng):
    x = oracle.with_spectrum(rng, 4096, np.geomspace(0.01, 10, 64))
    layers = {"norm": calibrated(x)}
    sizes = [diagnose(x, layers, m).layers[0].suggestion.group_size for m in (4, 64, 2048)]
    assert sizes == [1, 64, 64]
    suggestion = diagnose(rng.normal(size=x.shape), layers, 2048).layers[0].suggestion
    assert (suggestion.method, "correlated" in suggestion.reason) == ("bn", True)


@pytest.mark.parametrize("rank", [4, 32])
def test_redundant_features_are_called_so(rng, rank):
    x = np.tile(rng.normal(size=(2048, rank)), 64 // rank)
    (layer,) = diagnose(x, {"norm": calibrated(x)}).layers
    assert (layer.rank, layer.suggestion.method) == (rank, "itn-cor")
    assert "redundant" in layer.suggestion.reason


@pytest.mark.parametrize(("rows", "most"), [(50_000, 1.6), (400, 2.5)])
def test_chance_does_not_make_independent_features_look_correlated(rng, rows, most):
    x = rng.normal(size=(rows, 512)).astype("float32")
    (layer,) = diagnose(x, {"norm": calibrated(x)}, 128).layers
    assert max(layer.condition_before, layer.condition_after) < most
    assert (layer.suggestion.method, "hardly" in layer.suggestion.reason) == ("bn", True)


def test_no_finding_depends_on_the_units(x):
    # Only the small features have shifted, and the large one must not hide that.
    def findings(units):
        shifted = np.float32(x * units * [1, *[2] * 7])
        (layer,) = diagnose(shifted, {"norm": calibrated(x * units)}).layers
        assert (layer.rank, layer.shift_cause) == (8, "statistics")
        assert (layer.suggestion.method, layer.suggestion.group_size) == ("itn-cor", 8)
        return [layer.variance_shift, layer.mean_shift, layer.candidates[-1].relative_snd]

    assert findings([1e9, *[10] * 7]) == pytest.approx(findings(10), rel=1e-3)


def test_the_spectra_and_the_condition_that_a_suggestion_reaches(x):
    (layer,) = diagnose(x, {"norm": calibrated(x)}, 128).layers
    covariance = oracle.covariance_of(x)
    expected = {(None, 1): np.eye(8)}
    for method, size in [("bn", 1), ("itn-cor", 4), ("itn-cor", 8), ("zca", 8)]:
        shrinkage = oracle.default_shrinkage(method)
        blocks = oracle.covariances(x, size, 1e-3, shrinkage, samples=128)
        expected[method, size] = block_diag(*(oracle.whitening_matrix(b, method) for b in blocks))
    assert [(each.method, each.group_size) for each in layer.spectra] == list(expected)
    for spectrum, whitening in zip(layer.spectra, expected.values(), strict=True):
        values = np.linalg.eigvalsh(whitening @ covariance @ whitening.T)[::-1]
        assert spectrum.numbers == tuple(range(1, 9))
        assert spectrum.values == pytest.approx(values / values[0], rel=0.1)
        if (spectrum.method, spectrum.group_size) == ("itn-cor", 8):
            assert (layer.suggestion.method, layer.suggestion.group_size) == ("itn-cor", 8)
            assert layer.suggestion.condition == pytest.approx(values[0] / values[-1], rel=0.15)
    assert layer.suggestion.condition < layer.condition_after / 2


def test_one_sample_scatters_as_the_batches_means_do(rng):
    x = rng.normal(size=(20_000, 6)) * [1, 0, 1, 0, 0, 1]
    (layer,) = diagnose(x, {"norm": calibrated(x)}, 400, 40).layers
    scatters = {each.method: each for each in layer.scatters}
    assert set(scatters["bn"].features) <= {0, 2, 5}  # which are alive
    points = np.array(scatters["bn"].points)
    # The mean has the standard error 1 / √m, and the deviation 1 / √(2 m) of itself.
    expected = np.sqrt((1 + points.mean(axis=0) ** 2 / 2) / 400)
    assert points.std(axis=0) == pytest.approx(expected, rel=0.35)
    assert np.std(scatters["pca"].points, axis=0).max() > 3 * expected.max()


def test_the_plots_name_the_real_group_sizes(rng):
    x = oracle.correlated(rng, (1024, 32))
    report = diagnose(x, {"norm": calibrated(x)})
    overview, noise = report.plot().axes[2], report.plot("norm").axes[0]
    assert [line.get_label() for line in overview.lines[:-1]] == ["4", "16", "32"]
    assert [label.get_text() for label in noise.get_xticklabels()] == ["4", "16", "32"]
    assert "condition would be" in str(report)
    with pytest.raises(ValueError, match="`layer` must be"):
        report.plot("other")


def test_saved_forms_keep_names_as_text(x, tmp_path):
    name = "<img src=x onerror=\"alert('$\\bad$')\">&amp;"
    # A constant input must not put NaN into the JSON either.
    report = diagnose(0 * x, {name: calibrated(x)}, name=name)
    for suffix in ("json", "HTML", "png"):
        report.save(tmp_path / f"report.{suffix}")
    document = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (document["format_version"], document["layers"][0]["name"]) == (1, name)
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
    assert name in str(report)

    for page in ((tmp_path / "report.HTML").read_text("utf-8"), report._repr_html_()):
        parser, sources, texts = HTMLParser(), [], []
        parser.handle_starttag = lambda tag, attributes, s=sources: s.append(
            dict(attributes).get("src")
        )
        parser.handle_data = texts.append
        parser.feed(page)
        assert texts.count(name) == 4 + page.count("<details>")
        assert all(source.startswith("data:image/png") for source in sources if source)
    with pytest.raises(ValueError, match=r"`path` must be a name that ends in .json"):
        report.save(tmp_path / "report.txt")
    with pytest.raises(TypeError, match=r"the model that was diagnosed\. Received: str"):
        report.apply("model.keras", x)
