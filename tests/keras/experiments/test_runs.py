"""Single runs: both estimates at once, the store of results, and resuming."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from bwkeras._experiments import UserError
from bwkeras._experiments.recipes import scales
from bwkeras._experiments.training import estimates, fitting, runs, sgd
from bwkeras.layers import BatchWhitening
from tests.support.harness import to_numpy
from tests.support.oracle import assert_close

CLASSIFIER = {
    **scales.MLP[0],
    **{"model": "mlp", "norm": "cd-4", "width": 4, "batch_size": 32},
    **{"epochs": 3, "steps": 3, "learning_rate": 0.1, "sgd_momentum": 0.9, "drops": [0.5]},
}
GAN = {
    **scales.CONDITIONAL[0],
    **{"architecture": "dcgan", "width": 8, "discriminator_width": 8, "image_size": 8},
    **{"norm": "bn", "recovery": "scale_shift", "iterations": 5, "betas": [0.5, 0.9], "n_dis": 1},
    **{"batch_size": 16, "generator_batch_size": 16, "epochs": 3, "steps": 2},
    **{"classifier_steps": 2, "score_samples": 20},
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(settings=CLASSIFIER, **changes):
    settings = {**settings, "data": "digits", "seed": 0, **changes}
    function = runs.train_gan if "features" in settings else runs.train_classifier
    return function(runs.Workspace(settings), settings, "run")


def test_a_convolutional_recipe_refuses_images_with_their_channels_first():
    np.savez("planes.npz", x=np.zeros((50, 3, 32, 32), "uint8"), y=np.arange(50) % 2)
    with pytest.raises(UserError, match=r"looks like \(channels, height, width\)"):
        train(model="vgg", data="planes.npz")


def weights(result):
    model = keras.saving.load_model(Path(result["folder"], "model.keras"))
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def test_two_estimates_equal_two_layers(rng):
    both = estimates.TwoEstimates(momentum=0.9, method="zca", diversity=True)
    model = keras.Sequential([keras.Input((3,)), both])
    plain = [
        BatchWhitening(-1, 0.9, method="zca", estimate=name) for name in ("covariance", "whitening")
    ]
    batches = rng.normal(size=(5, 8, 3))
    for batch in batches:
        for layer in (model, *plain):
            layer(batch, training=True)
    with estimates.by_whitening(model):
        assert_close(model.predict_on_batch(batch), to_numpy(plain[1](batch)), 1e-5)
    assert_close(model.predict_on_batch(batch), to_numpy(plain[0](batch)), 1e-5)
    covariances = [np.cov(batch.T, ddof=0) for batch in batches]
    assert_close(both.diversities()["covariance"].deviation[0], np.std(covariances, axis=0), 1e-4)


@pytest.mark.parametrize(("settings", "last"), [(CLASSIFIER, 1), (CLASSIFIER, 3), (GAN, 2)])
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(monkeypatch, settings, last):
    whole, saved, back_up = train(settings), [], fitting._back_up
    expected = weights(whole)
    shutil.rmtree(whole["folder"])

    def die_after_saving(model, history, folder):
        back_up(model, history, folder)
        saved.append(len(history.epochs))
        if saved[-1] == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(fitting, "_back_up", die_after_saving)
    with pytest.raises(KeyboardInterrupt):
        train(settings)
    resumed = train(settings)
    assert saved == [1, 2, 3]
    assert resumed["epochs"] == whole["epochs"]
    np.testing.assert_array_equal(weights(resumed), expected)
    assert not Path(resumed["folder"], "backups").exists()


@pytest.mark.slow
def test_a_finished_run_is_not_done_again(monkeypatch):
    first = train(norm="bn", epochs=1)
    assert (first["status"], first["versions"]["keras"]) == ("finished", keras.__version__)
    assert train(norm="bn", epochs=1, seed=1)["folder"] != first["folder"]
    monkeypatch.delattr(sgd, "train")
    assert train(norm="bn", epochs=1, seeds=7) == first
    Path(first["folder"], "result.json").write_text("{")
    with pytest.raises(UserError, match="delete it to train again"):
        train(norm="bn", epochs=1)


@pytest.mark.parametrize("settings", [CLASSIFIER, GAN], ids=["classifier", "gan"])
@pytest.mark.slow
def test_divergence_is_recorded(settings):
    folder = Path(train(settings, learning_rate=1e30)["folder"])
    result = json.loads((folder / "result.json").read_text(), parse_constant=pytest.fail)
    assert (result["status"], result["diverged_in_epoch"]) == ("diverged", 1)
    assert not (folder / "model.keras").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"drops": [0.6, 0.3]}, {0: 1, 29: 1, 30: 0.1, 59: 0.1, 60: 0.01}),
        ({"schedule": "cosine"}, {0: 1, 50: 0.50005, 100: 1e-4}),
    ],
)
def test_schedules(changes, expected):
    rate = sgd.rate(sgd.Regimen(1, 2, 1.0, 0, **changes), 100)
    assert {step: float(rate(step)) for step in expected} == pytest.approx(expected, rel=1e-3)
