import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from bwref.torch import BatchWhitening, convert, freeze, recalibrate
from tests.ref.torch.surgery.networks import (
    BatchNormAct2d,
    Block,
    assert_predicts,
    assert_state,
    kinds,
    network,
    trained,
)
from tests.support import oracle
from tests.support.oracle import assert_close


@pytest.mark.parametrize(("method", "estimate"), [("itn-cor", "covariance"), ("pca", "whitening")])
def test_a_coloring_keeps_the_predictions(x, method, estimate):
    old = network(x)
    before = copy.deepcopy(old.state_dict())
    new = convert(old, data=x, recovery="coloring", method=method, estimate=estimate, group_size=3)
    assert kinds(new).count(BatchWhitening) == 3
    assert_predicts(new, old, 2 * torch.randn_like(x))
    assert_state(old, before)
    assert not {x.data_ptr() for x in old.parameters()} & {x.data_ptr() for x in new.parameters()}


def test_data_alone_keeps_the_predictions_through_a_group_coloring(x):
    new = convert(old := network(x), data=x, group_size=3)
    assert new[1].weight.shape == (3, 3, 3)
    assert_predicts(new, old, 2 * torch.randn_like(x))
    assert convert(old, data=x, recovery="scale_shift")[1].weight.shape == (8,)
    assert convert(old, data=x, affine=False)[1].weight is None


def test_without_data_a_group_coloring_starts_as_the_old_scales(x):
    old = network(x)
    assert_predicts(convert(old, method="zca", recovery="group_coloring", group_size=3), old, x)


def test_settings_and_flags_carry_over(x):
    old = network(x, lambda n: nn.BatchNorm2d(n, 1e-4, 0.3)).double().train()
    old[1].eval().weight.requires_grad_(False)
    new = convert(old, ["1", "3.norm"], method="bn")
    assert [x.training for x in new.modules()] == [x.training for x in old.modules()]
    assert [x.requires_grad for x in new.parameters()] == [
        x.requires_grad for x in old.parameters()
    ]
    assert (new[1].eps, new[1].momentum, type(new[-1])) == (1e-4, "auto", nn.BatchNorm1d)
    assert_predicts(new.eval(), old, x.double(), 1e-9)


def test_data_sets_the_new_statistics(x):
    new = convert(old := network(x), lambda norm: norm.num_features == 8, data=x)
    rows = old[0](x).detach().movedim(1, -1).reshape(-1, 8)
    expected = oracle.covariances(rows, None, 1e-5, "auto", samples=32 * len(rows) // len(x))
    assert_close(new[1].running_covariance, expected, 1e-4)


def test_what_is_shared_stays_shared():
    old = nn.Sequential(norm := nn.BatchNorm1d(4), norm, nn.BatchNorm1d(4))
    old[2].weight, old.extra = norm.weight, [norm]
    new = convert(old, "1")
    assert isinstance(new[0], BatchWhitening)
    assert new[0] is new[1] is new.extra[0]
    assert new[2].weight is new[0].weight is not norm.weight


@pytest.mark.parametrize("settings", [{"affine": False}, {"bias": False}, {"momentum": None}])
def test_a_lone_norm(x, settings):
    old = nn.BatchNorm2d(3, **{key: value for key, value in settings.items() if key != "bias"})
    if "bias" in settings:
        old.bias = None  # As `bias=False` does, in the versions that have it.
    old = trained(old, x)
    assert_predicts(convert(old, data=x, recovery="coloring"), old, x)
    assert list(dict(convert(old).named_parameters())) == list(dict(old.named_parameters()))


def test_the_meta_device():
    with torch.device("meta"):
        old = nn.Sequential(nn.BatchNorm1d(4))
    assert all(x.is_meta for x in convert(old).state_dict().values())


def test_a_norm_without_statistics_cannot_keep_its_predictions_whitened(x):
    old = network(x, flat=lambda n: nn.BatchNorm1d(n, track_running_stats=False))
    with pytest.warns(UserWarning, match="'7' have no running statistics"):
        assert_predicts(convert(old, data=x, recovery="coloring"), old, x)


def test_timms_norm_keeps_its_activation(x, monkeypatch):
    old = network(x, BatchNormAct2d)
    with pytest.raises(ValueError, match=r"'1' \(BatchNormAct2d\) has a `forward` of its own"):
        convert(old)
    monkeypatch.setattr(BatchNormAct2d.forward, "__module__", "timm.layers.norm_act")
    new = convert(old, data=x, recovery="coloring")
    assert [type(each) for each in new[1]] == [BatchWhitening, nn.Dropout, nn.PReLU]
    assert_predicts(new, old, x)
    assert_predicts(freeze(new, data=x), old, x)


def test_a_copy_that_differs_is_refused(x):
    class Peeking(Block):
        def forward(self, x):
            return super().forward(x) + self.norm.bias[:, None, None]

    old = trained(nn.Sequential(nn.Conv2d(3, 8, 1), Peeking(nn.BatchNorm2d)), x)
    with pytest.raises(ValueError, match="first differs at its output"):
        convert(old, data=x, recovery="coloring")
    assert BatchWhitening in kinds(convert(old, data=x, recovery="coloring", check=False))


@pytest.mark.parametrize(
    ("change", "arguments", "words"),
    [
        (None, {"names": ["3.nrm"]}, "lacks. The nearest are '3.norm'"),
        (None, {"names": "0"}, "'0', which is a Conv2d, not a batch norm"),
        (None, {"axis": -1}, "axis of the old"),
        (None, {"data": []}, "no batches"),
        (None, {"data": torch.ones(9, 3, 6, 6) / 0}, "input of '1' holds NaN"),
        (lambda m: m[1].register_forward_hook(print), {}, "'1' .* has hooks"),
        (lambda m: setattr(m, "forward", torch.compile(m.forward)), {}, "`forward` that refers"),
        (None, {"data": [{"image": torch.ones(9, 3, 6, 6)}]}, "fails on a batch of `data`.*image"),
        (lambda m: m.append(nn.LazyBatchNorm1d()), {}, "no size yet"),
        (lambda m: setattr(m, "head", lambda x: m[1](x)), {}, "`head` that refers to the original"),
        (
            lambda m: m[0].add_module("spare", nn.BatchNorm1d(2)),
            {"data": True},
            "reached '0.spare'",
        ),
    ],
)
def test_convert_refuses(x, change, arguments, words):
    old = network(x)
    change and change(old)
    with pytest.raises(ValueError, match=words):
        convert(old, **{k: x if v is True else v for k, v in arguments.items()})


@pytest.mark.parametrize("method", [None, "zca-cor", "pca-cor"])
def test_the_tools_on_features_in_very_different_units(rng, method):
    x = torch.tensor(oracle.correlated(rng, (200, 4)) * [1e4, 1, 1e-1, 30], dtype=torch.float32)
    old = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0))
    new = convert(trained(old, x), data=x, recovery="coloring", method=method)
    assert_predicts(new, old, x)
    assert_predicts(freeze(new), old, x)
    recalibrate(new := convert(nn.BatchNorm1d(4), method=method).eval(), x)
    expected = oracle.whiten(x, method or "itn-cor", epsilon=1e-5)
    assert_close(freeze(new)(x).detach(), expected, 1e-3)


def test_a_wrapper_that_copies_the_norm_itself_is_refused():
    class Stubborn(nn.BatchNorm1d):
        def __deepcopy__(self, memo):
            return Stubborn(self.num_features)

    with pytest.raises(ValueError, match="a `__deepcopy__` keeps it"):
        convert(nn.Sequential(checkpoint_wrapper(Stubborn(4))), lambda norm: True)
