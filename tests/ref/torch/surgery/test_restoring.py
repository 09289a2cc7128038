"""`freeze(to="batch_norm")`: the original class loads the result, and predicts the same."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from bwref.torch import BatchWhitening, compare, convert, diagnose, freeze, recalibrate
from tests.ref.torch.surgery import resnet
from tests.ref.torch.surgery.networks import (
    BatchNormAct2d,
    Block,
    Wired,
    assert_predicts,
    assert_state,
    kinds,
    network,
    trained,
)
from tests.support.oracle import assert_close

restore = partial(freeze, to="batch_norm")


def tuned(old, x, **arguments):
    """A converted copy whose whitening is far from what the batch norms did."""
    return trained(convert(old, data=x, **{"group_size": 3, **arguments}), x)


def assert_ships(model, old, x, **arguments):
    before, new = copy.deepcopy(model.state_dict()), restore(model, data=x, **arguments)
    assert repr(new) == repr(old)
    old.load_state_dict(new.state_dict())
    assert_predicts(old, model, torch.randn_like(x))
    assert_state(model, before)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"recovery": "scale_shift", "method": "zca", "estimate": "whitening"},
        {"recovery": "coloring", "method": "cholesky"},
        {"eps": 0.5, "momentum": 0.7},
    ],
    ids=str,
)
def test_the_original_loads_the_state(x, arguments):
    old = network(x, partial(nn.BatchNorm2d, eps=0.1, momentum=None))
    assert_ships(pickle.loads(pickle.dumps(tuned(old, x, **arguments))), old, x)


@pytest.mark.parametrize("kind", [partial(nn.BatchNorm2d, affine=False), nn.SyncBatchNorm])
def test_other_norms_come_back_as_they_were(x, kind):
    old = trained(nn.Sequential(nn.ConvTranspose2d(3, 6, 2, groups=3, bias=False), kind(6)), x)
    assert_ships(tuned(old, x, group_size=2).double(), old.double(), x.double())


def test_timms_norm_takes_its_activation_back(x, monkeypatch):
    monkeypatch.setattr(BatchNormAct2d.forward, "__module__", "timm.layers.norm_act")
    model = tuned(old := network(x, BatchNormAct2d), x)
    nn.init.constant_(model[1].act.weight, 0.7)
    assert_ships(model, old, x)


def test_without_training_the_old_kernel_comes_back(x):
    old = network(x)
    nn.init.uniform_(old[1].weight, -2, -1)
    new = restore(convert(old, "1", data=x, group_size=3), data=x)
    assert_close(new[0].weight.detach(), old[0].weight.detach(), 1e-5)


def test_the_statistics_are_those_of_the_new_layers_output(x):
    model = tuned(network(x), x, method="zca", eps=0.01)
    recalibrate(model, x)
    new = restore(model, data=x)
    variance, mean = torch.var_mean(new[0](x).detach(), (0, 2, 3), correction=0)
    assert_close(new[1].running_mean, mean, 1e-4)
    assert_close(new[1].running_var, variance, 1e-4)


def test_dead_channels_and_zero_scales(x):
    old = network(x)
    with torch.no_grad():
        old[0].weight[0] = old[1].weight[1] = 0
    assert_ships(convert(old, data=x), old, x)


@pytest.mark.parametrize("method", ["itn-cor", "bn"])
@pytest.mark.parametrize("silent", [slice(1), slice(None)])
def test_a_scale_of_zero_leaves_the_filters_before_it(x, method, silent):
    old = trained(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), x)
    with torch.no_grad():
        old[1].weight[silent] = 0
    model = convert(old, data=x, method=method)
    for each in (old, model):  # so that the old numbers cannot just be handed back
        each[1].bias.data += 1
    new = restore(model)
    assert_close(new[0].weight.detach(), old[0].weight.detach(), 1e-4)
    assert not new[1].weight[silent].any()
    assert_close(new[1].running_var, old[0](x).detach().var((0, 2, 3), correction=0), 1e-3)
    assert_predicts(new, old, x)


def test_a_module_built_by_hand_gives_a_batch_norm_with_its_arguments(x):
    model = network(x, partial(BatchWhitening, method="zca"), partial(BatchWhitening, eps=0.2))
    assert_ships(model, network(x, flat=partial(nn.BatchNorm1d, eps=0.2)), x)


def test_a_norm_that_mixes_nothing_needs_no_layer_before_it(x):
    old = trained(nn.Sequential(nn.ReLU(), nn.BatchNorm2d(3)), x)
    assert_ships(tuned(old, x, method="bn", eps=0.3), old, x)


def tied(first, second):
    second.weight = first.weight
    return first, second


def tied_layers():
    first, second = tied(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1))
    return nn.Sequential(first, BatchWhitening(3), second)


def tied_norms():
    first, second = tied(nn.BatchNorm2d(3), nn.BatchNorm2d(3))
    old = nn.Sequential(nn.Conv2d(3, 3, 1), first, nn.Conv2d(3, 3, 1), second)
    return convert(old, recovery="group_coloring")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), BatchWhitening(3)), "'2'.*a ReLU"),
        (lambda: nn.Sequential(nn.Conv2d(3, 3, 1, groups=3), BatchWhitening(3)), "'1'.*no groups"),
        (lambda: Wired(lambda m, x: m.norm(y := m.conv(x)) + y), "'norm'.*and nowhere else"),
        (lambda: nn.Sequential(nn.Linear(6, 3), BatchWhitening(3, axis=-1)), "'1'.*on axis 1"),
        (tied_layers, "'1'.*That layer shares a parameter"),
        (tied_norms, "'1'.*It would share a parameter"),
    ],
)
def test_what_cannot_be_restored_is_named(x, make, words):
    with pytest.raises(ValueError, match=words):
        restore(trained(make(), x), data=x)


def test_another_target_is_refused(x):
    with pytest.raises(ValueError, match="`to` must be 'batch_norm'"):
        freeze(network(x), to="batch")


def test_a_class_with_other_methods_needs_the_users_word(x):
    class WithFeatures(Block):
        def features(self, x):
            return self.norm(self.conv(x))

    old = trained(nn.Sequential(nn.Conv2d(3, 8, 1), WithFeatures(nn.BatchNorm2d)), x)
    with pytest.raises(ValueError, match=r"'1\.norm'.*other methods.*`check=False`"):
        restore(model := tuned(old, x), data=x)
    assert_ships(model, old, x, check=False)


SERVE = """
import sys
sys.modules["bwref"] = None  # Importing it now fails.
import torch, resnet
model, folder = resnet.Classifier().eval(), sys.argv[1]
model.load_state_dict(torch.load(f"{folder}/weights.pt"))
torch.save(model(torch.load(f"{folder}/images.pt"))["logits"].detach(), f"{folder}/logits.pt")
"""


@pytest.mark.slow
def test_a_fine_tuned_resnet_is_served_without_this_package(x, tmp_path):
    old, labels = trained(resnet.Classifier(), x), x.mean((2, 3)).argmax(1)
    assert len(diagnose(old, x, batch_size=4).layers) == kinds(old).count(nn.BatchNorm2d)

    def train(copy, factor):
        copy.train()(x, labels)["loss"].backward()
        torch.optim.SGD(copy.parameters(), 0.1 * factor).step()

    def loss(copy):
        return copy(x, labels)["loss"]

    options = {"mode": "min", "rate_factors": [1], "candidates": "ends"}
    result = compare(old, train, loss, data=x, **options)
    assert result.best["bn"].score < loss(old.eval())

    model = convert(old, data=x, group_size=5)
    assert nn.BatchNorm2d not in kinds(model)
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 0.05), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(x, labels)["loss"])
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    recalibrate(model.eval(), x)

    with pytest.raises(ValueError, match=r"'embedder\.0\.normalization'.*pass `data`"):
        restore(model)
    with pytest.warns(UserWarning, match="merged inside the parts of 'Classifier'"):
        torch.save(restore(model, data=x).state_dict(), tmp_path / "weights.pt")
    torch.save(images := torch.randn_like(x), tmp_path / "images.pt")
    command = [sys.executable, "-c", SERVE, tmp_path]
    subprocess.run(command, check=True, cwd=Path(resnet.__file__).parent)
    assert_close(torch.load(tmp_path / "logits.pt"), model(images)["logits"].detach(), 1e-4)


def test_what_training_would_make_unfoldable_is_refused_before_it(x):
    old = trained(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.BatchNorm2d(4)), x)
    with pytest.raises(ValueError, match="cannot become a batch norm"):
        restore(convert(old, data=x), data=x)
