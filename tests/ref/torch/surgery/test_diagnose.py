"""`diagnose` on PyTorch modules. The measurements themselves are tested with the shared tools."""

import copy
import json
from importlib import metadata

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from bwref import fit_whitening
from bwref.torch import BatchWhitening, InstanceWhitening, PatchWhitening, Whitening, diagnose
from tests.ref.torch.surgery.networks import assert_predicts, assert_state, global_random_state


class Classifier(nn.Module):
    """Takes and gives dicts, as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.BatchNorm2d(3), nn.BatchNorm1d(3)
        self.drop = nn.Dropout(0.5)

    def forward(self, pixel_values=None, labels=None):
        return {"logits": self.second(self.drop(self.first(pixel_values)[:, :, 0, 0]))}


@pytest.fixture
def images():
    return (torch.randn(600, 3, 2, 2) * 2).cumsum(1)


def test_a_loader_of_dicts_is_measured_and_nothing_is_changed(images):
    model = Classifier().eval()
    model.second.train()
    state, generators = copy.deepcopy(model.state_dict()), global_random_state()
    examples = [{"pixel_values": x, "labels": 0, "file": "a.png"} for x in images]
    report = diagnose(model, DataLoader(examples, 37, shuffle=True), batch_size=100, num_batches=6)

    first, second = report.layers
    covariance = np.cov(images.movedim(1, 0).flatten(1).numpy())
    assert (first.name, first.samples, second.samples) == ("first", 400, 100)
    assert first.condition_before == pytest.approx(np.linalg.cond(covariance), rel=0.1)
    assert (first.dropout_shift, first.shift_cause) == (pytest.approx(1), "statistics")
    assert (second.dropout_shift, second.shift_cause) == (pytest.approx(2, rel=0.15), "dropout")
    saved = json.loads(report.to_json())
    assert (saved["model"], saved["version"]) == ("Classifier", metadata.version("batch-whitening"))
    assert_state(model, state)
    assert [x.training for x in model.modules()] == [False, False, True, False]
    np.testing.assert_equal(global_random_state(), generators)


def test_dropout_that_is_off_in_training_is_not_blamed(images):
    model = Classifier()
    model.drop.eval()
    report = diagnose(model, images, batch_size=300, num_batches=4)
    assert report.layers[1].dropout_shift == pytest.approx(1)


def test_norms_that_cannot_be_measured_get_a_note(images):
    norms = BatchWhitening(3), nn.BatchNorm2d(3, track_running_stats=False), InstanceWhitening(3)
    report = diagnose(nn.Sequential(*norms), images, batch_size=300, num_batches=4)
    assert [(x.name, x.method) for x in report.layers] == [("0", "itn-cor")]
    assert sorted(note[:13] for note in report.notes) == ["1 is left out", "2 is left out"]


def test_only_a_convolution_of_raw_pixels_gets_the_advice_on_patches(images):
    def is_advised(*stem):
        model = nn.Sequential(*stem, nn.BatchNorm2d(4))
        return "PatchWhitening" in str(diagnose(model, images, batch_size=8, num_batches=4))

    assert is_advised(nn.Conv2d(3, 4, 1))
    assert not is_advised(PatchWhitening(3, 1).adapt(images), nn.Conv2d(3, 4, 1))


def test_the_suggestions_are_applied_from_data_that_can_be_read_once(images):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)).eval()
    report = diagnose(model, images, batch_size=300, num_batches=4)
    new = report.apply(model, iter(images.split(200)))
    assert [(type(x), x.group_size) for x in new[::2]] == [(BatchWhitening, 3), (BatchWhitening, 4)]
    assert_predicts(new, model, images, 1e-3)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (nn.Linear(3, 3), torch.ones(99, 3), "has no batch norm"),
        (nn.LazyBatchNorm1d(), torch.ones(99, 3), "call it once"),
        (nn.BatchNorm1d(3), torch.ones(9, 3), "half of the 9 examples"),
        (nn.BatchNorm1d(3), torch.ones(99, 3) / 0, "NaN or infinity"),
        (nn.BatchNorm1d(3), [torch.ones(50, 3, 4), torch.ones(50, 3, 5)], "padded to one shape"),
        (BatchWhitening(3), [((torch.ones(99, 3), torch.ones(2)), 0)], "on their first axis"),
    ],
)
def test_refusals(model, data, message):
    with pytest.raises(ValueError, match=message):
        diagnose(model, data, batch_size=32)


@pytest.mark.parametrize("patches", [False, True])
def test_a_fitted_module_that_gets_other_units_is_flagged(patches):
    x = 255 * torch.rand(1500, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    module = PatchWhitening(3, 2).adapt(x) if patches else Whitening(fit_whitening(x, axis=1))
    reports = [diagnose(nn.Sequential(module), each, batch_size=128) for each in (x, x / 255)]
    assert [report.fitted[0].flagged for report in reports] == [False, True]
    assert reports[0].fitted[0].variance == pytest.approx(1, abs=0.25)
