"""`diagnose` on fitted layers, whose input may not be what they were fitted to."""

import keras
import numpy as np
import pytest

from bwkeras import diagnose
from bwkeras.layers import PatchWhitening, Whitening
from tests.keras.surgery.backends import cases, everywhere

LAYERS = [
    lambda: PatchWhitening(2),
    lambda: PatchWhitening(3, 1, "same", data_format="channels_first"),
    lambda: Whitening(axis=(1, 2, 3)),
    lambda: Whitening("pca", axis=1, n_components=2),
    lambda: PatchWhitening(3, shrinkage=0.95),
    lambda: Whitening(center=False, shrinkage=0.5),
]


def pixels(rng):
    """Smooth images from 0 to 255."""
    walk = rng.normal(size=(3000, 4, 4, 4)).cumsum(1).cumsum(2)
    return np.float32(np.clip(128 + 15 * walk, 0, 255))


def adapted(layer, x, *after):
    layer.adapt(x)
    return keras.Sequential([keras.Input(x.shape[1:]), layer, *after])


@everywhere
@pytest.mark.parametrize("make", cases(LAYERS, tensorflow=[0], jax=[2]))
def test_data_in_other_units_is_flagged_and_new_data_of_the_same_kind_is_not(rng, make):
    model, x = adapted(make(), pixels(rng)), pixels(rng)
    (same,) = diagnose(model, x, batch_size=256, num_batches=4).fitted
    assert not same.flagged
    shrinkage = model.layers[0].get_config()["shrinkage"] or 0
    assert 0.7 < same.variance < 1.3 / (1 - shrinkage)
    report = diagnose(model, x / 255, batch_size=256, num_batches=4)
    assert report.fitted[0].variance == pytest.approx(same.variance / 255**2, rel=0.3)
    assert "not white" in str(report)
    assert "0 to 255" in report.to_html()
    assert diagnose(model, 255 * x, batch_size=256, num_batches=4).fitted[0].flagged


def test_an_offset_alone_is_flagged_beside_the_norms(rng):
    x = np.float32(rng.normal(size=(2000, 4)))
    model = adapted(Whitening(), x, keras.layers.BatchNormalization())
    report = diagnose(model, x + 2, batch_size=256, num_batches=4)
    assert (len(report.layers), report.fitted[0].flagged) == (1, True)
    assert report.fitted[0].offset == pytest.approx(4, rel=0.1)


def test_a_layer_that_undoes_whitening_is_not_judged(rng):
    x = np.float32(100 * rng.normal(size=(2000, 4)))
    model = adapted(Whitening(invert=True), x, keras.layers.BatchNormalization())
    assert diagnose(model, x, batch_size=256, num_batches=4).fitted == ()


@pytest.mark.parametrize("seed", range(4))
def test_rare_features_are_no_reason_for_a_flag(rng, seed):
    x = np.float32(rng.random((6000, 60)) < np.geomspace(3e-4, 0.3, 60))
    assert not diagnose(adapted(Whitening(), x), x, batch_size=64, rng=seed).fitted[0].flagged


def test_masked_positions_do_not_count(rng):
    x = np.float32(5 + rng.normal(size=(600, 8, 3)))
    (layer := Whitening()).adapt(x)
    x[:, 4:] = 0
    model = keras.Sequential([keras.Input((8, 3)), keras.layers.Masking(), layer])
    assert not diagnose(model, x, batch_size=64, num_batches=4).fitted[0].flagged
