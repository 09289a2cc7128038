"""`convert` leaves alone what it would damage."""

import pytest
import torch
from torch import nn
from torch.ao.nn import intrinsic
from torch.ao.nn.intrinsic import qat

from bwref.torch import BatchWhitening, convert
from tests.ref.torch.surgery.networks import assert_predicts, kinds, network, trained


def stop_tracking(model):
    model[1].track_running_stats = False


FREEZING = {
    "no gradients": lambda model: model.requires_grad_(False),
    "eval": lambda model: model.eval(),
    "no tracking": stop_tracking,
}


def with_frozen_backbone(x, how="no gradients", **settings):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, **settings))
    model = trained(nn.Sequential(backbone, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), x).train()
    FREEZING[how](backbone)
    return model


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("how", FREEZING)
def test_a_frozen_backbone_keeps_its_features(x, how, affine):
    old = with_frozen_backbone(x, how, affine=affine)
    with pytest.warns(UserWarning, match=r"^'0\.1' stay batch norms: they are frozen"):
        new = convert(old)
    assert isinstance(new[2], BatchWhitening)
    assert_predicts(new[0].eval(), old[0], x, 0)


def test_a_frozen_norm_is_replaced_if_named_or_if_the_predictions_stay(x):
    old = with_frozen_backbone(x)
    assert isinstance(convert(old, "0.1")[0][1], BatchWhitening)
    new = convert(old, data=x, recovery="coloring").eval()
    assert kinds(new).count(BatchWhitening) == 2
    assert_predicts(new, old, x)
    with pytest.warns(UserWarning, match="they are frozen"):
        assert_predicts(convert(old[0].eval(), data=x, recovery="scale_shift"), old[0], x, 0)


class Dropping(nn.Module):
    """The order of its attributes says the opposite of what ``forward`` does."""

    def __init__(self):
        super().__init__()
        self.harmed, self.drop, self.safe = nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4)

    def forward(self, x):
        x = self.safe(x)
        if self.training:
            x = nn.functional.dropout(x, 0.5)
        return self.drop(self.harmed(x.reshape(-1, 4)))


class Untraceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x.sum() else x


def chain(kind, *between):
    return kind(nn.BatchNorm1d(4), nn.Linear(4, 4), *between, nn.BatchNorm1d(4))


@pytest.mark.parametrize(
    ("old", "path"),
    [
        (chain(nn.Sequential, nn.Dropout()), "3"),
        (chain(nn.Sequential, nn.Sequential(nn.AlphaDropout()), nn.Flatten()), "4"),
        (chain(Untraceable, nn.Dropout(), nn.Identity()), "4"),
        (chain(nn.Sequential, nn.Dropout(), nn.ReLU()), "4"),
        (chain(nn.Sequential, nn.Dropout(), nn.Linear(4, 4), nn.ReLU()), "5"),
        (chain(Untraceable, nn.Dropout(), nn.Linear(4, 4)), "4"),
        (Dropping(), "harmed"),
    ],
)
def test_a_norm_after_dropout_is_left_alone_unless_named(old, path):
    with pytest.warns(UserWarning, match=f"^'{path}' stay batch norms: .* after dropout"):
        new = convert(old)
    assert type(new.get_submodule(path)) is nn.BatchNorm1d
    assert kinds(new).count(BatchWhitening) == 1
    assert isinstance(convert(old, path).get_submodule(path), BatchWhitening)


@pytest.mark.parametrize("kind", [nn.Sequential, Untraceable])
@pytest.mark.parametrize(
    "between",
    [
        [nn.Dropout(0)],
        [nn.Dropout(), nn.Conv1d(4, 4, 1)],
        [nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, 4)],
    ],
)
def test_other_dropout_is_no_reason(kind, between):
    assert kinds(convert(chain(kind, *between))).count(BatchWhitening) == 2


def test_nor_is_dropout_before_a_function_with_weights_or_one_whose_shape_is_read():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(4))
            self.first, self.second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)

        def forward(self, x):
            dropped = nn.functional.dropout(x, 0.5)
            return self.first(dropped @ self.weight.T) + self.second(x.view(dropped.size(0), 4))

    assert kinds(convert(Functional())).count(BatchWhitening) == 2


@pytest.mark.parametrize("old", [0.001, None, 0.3])
def test_the_momentum_is_the_default_unless_it_is_given(old):
    assert convert(nn.BatchNorm1d(4, momentum=old)).momentum == "auto"
    assert convert(nn.BatchNorm1d(4, momentum=old), momentum=0.01).momentum == 0.01


def test_a_module_that_whitens_already_stays(x):
    new = convert(convert(network(x), "1", method="zca"))
    assert [each.method for each in (new[1], new[-1])] == ["zca", "itn-cor"]


@pytest.mark.filterwarnings("ignore")
def test_a_fused_norm_is_refused():
    settings = torch.ao.quantization.default_qat_qconfig
    for fused in (
        intrinsic.ConvBn2d(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)),
        qat.ConvBn2d(3, 4, 1, qconfig=settings),
        qat.LinearBn1d(3, 4, qconfig=settings),
    ):
        with pytest.raises(ValueError, match="is fused with another layer"):
            convert(nn.Sequential(fused))
