import contextlib
import copy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)

from bwref._tools.affine import Affine
from bwref.torch import BatchWhitening, convert, freeze
from bwref.torch._surgery import stock
from tests.ref.torch.surgery.networks import (
    Wired,
    assert_predicts,
    assert_state,
    kinds,
    network,
    trained,
)
from tests.support.oracle import assert_close


def assert_stock(model):
    assert not any(kind.__module__.startswith("bwref") for kind in kinds(model))


@pytest.mark.parametrize("method", ["itn-cor", "cholesky"])
def test_freeze_merges(x, method):
    old = convert(network(x), method=method, group_size=3)
    before = copy.deepcopy(trained(old, x).train().state_dict())
    with pytest.warns(UserWarning, match="not checked as a whole, since it takes no made-up input"):
        new = freeze(old)
    assert [type(each) for each in (new[1], new[3].norm, new[-1])] == [nn.Identity] * 3
    assert_state(old, before)
    assert old.training
    assert_predicts(new, old, x)


@pytest.mark.slow
def test_a_frozen_module_loads_without_this_package(x, tmp_path):
    layers = [nn.Conv2d(3, 4, 1), BatchWhitening(4), BatchWhitening(4), BatchWhitening(6, axis=2)]
    old = trained(nn.Sequential(*layers), x)
    old[3]._ranks = frozenset()
    torch.save((freeze(old), x, old(x).detach()), tmp_path / "frozen.pt")
    program = (
        "import sys, torch; sys.modules['bwref'] = None\n"
        "model, x, y = torch.load('frozen.pt', weights_only=False)\n"
        "torch.testing.assert_close(model(x), y, atol=1e-4, rtol=0)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def stashing(m, x):
    m.cache = SimpleNamespace(features=m.conv(x))
    return m.norm(m.cache.features)


UNSAFE = {
    "an activation": lambda m, x: m.norm(m.conv(x).relu()),
    "in place": lambda m, x: [h := m.conv(x), h.relu_(), m.norm(h)][2],
    "a second reader": lambda m, x: m.norm(h := m.conv(x)) + h,
    "a second call": lambda m, x: m.norm(m.conv(x)) + m.conv(2 * x),
    "a second input": lambda m, x: m.norm(m.conv(x)) + m.norm(x),
    "its weight": lambda m, x: m.norm(m.conv(x)) + m.conv.weight.sum(),
    "its weight in a list": lambda m, x: m.norm(m.conv(x)) + next(m.conv.parameters()).sum(),
    "a stored output": stashing,
    "a branch": lambda m, x: m.norm(m.conv(x)) if x.mean() > 0 else m.conv(x),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_what_is_unsafe_is_not_merged(x, name):
    old = trained(Wired(UNSAFE[name]), x)
    for new in (freeze(old), freeze(old, data=x)):
        assert torch.equal(new.conv.weight, old.conv.weight)
        assert_stock(new)
        assert_predicts(new, old, x)


def test_a_hooked_or_reparametrized_convolution_is_not_merged(x):
    first, second = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 3, 1)), nn.Conv2d(3, 3, 1)
    second.register_forward_hook(lambda module, args, y: y.relu())
    old = trained(nn.Sequential(first, BatchWhitening(3), second, BatchWhitening(3)), x)
    assert_predicts(freeze(old), old, x)


@pytest.mark.parametrize("reaches_in", [False, True])
def test_data_allows_merging_within_a_module_that_cannot_be_traced(x, reaches_in):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Wired(lambda m, x: m.norm(m.conv(x)))
            self.extra = (lambda m, x: m.inner.conv(x)) if reaches_in else (lambda m, x: 0)

        def forward(self, x):
            x = x[None] if x.ndim == 3 else x
            return self.inner(x) + self.extra(self, x)

    old = trained(Branching(), x)
    with pytest.warns(UserWarning, match="Pass `data`"):
        assert_predicts(freeze(old), old, x)
    unchecked = pytest.warns(UserWarning, match="inside the parts of 'Branching'")
    with contextlib.nullcontext() if reaches_in else unchecked:
        new = freeze(old, data=x)
    assert isinstance(new.inner.norm, nn.Conv2d if reaches_in else nn.Identity)
    assert_predicts(new, old, x)


@given(
    kind=st.sampled_from([*stock.RANKS, nn.Linear, nn.Identity]),
    groups=st.sampled_from([1, 2, 12]),
    size=st.sampled_from([1, 3, 5, 6, 12]),
    axis=st.sampled_from([1, 1, -1]),
    recovery=st.sampled_from(["scale_shift", "coloring"]),
    knows_rank=st.booleans(),
)
def test_any_pair_freezes(kind, groups, size, axis, recovery, knows_rank):
    if kind in stock.RANKS:
        first, rank = kind(12, 12, 3, padding=1, groups=groups), stock.RANKS[kind]
    else:
        first, rank = kind(12, 12), 2 + groups % 2
    x = torch.randn(4, *[12] * (rank - 1))
    old = trained(
        nn.Sequential(first, BatchWhitening(12, axis=axis, group_size=size, recovery=recovery)), x
    )
    if not knows_rank:
        old[1]._ranks = frozenset()
    assert_stock(new := freeze(old))
    assert_predicts(new, old, x)


def test_a_wide_dense_norm_keeps_only_its_blocks():
    old = trained(BatchWhitening(1024, group_size=16), x := torch.randn(64, 1024))
    with pytest.warns(UserWarning, match="17,408 parameters, 325% more than the 4,096"):
        new = freeze(old)
    assert sum(each.numel() for each in new.parameters()) == 1024 * 17
    assert_predicts(new, old, x)


def test_freeze_checks_itself(x, monkeypatch):
    old = trained(nn.Sequential(nn.Conv2d(3, 4, 1), BatchWhitening(4)), x)
    monkeypatch.setattr(stock, "merged", lambda layer, affine: copy.deepcopy(layer))
    with pytest.raises(ValueError, match=r"first differs at the layer '1' \(BatchWhitening\)"):
        freeze(old)


def test_freeze_refuses(x):
    with pytest.raises(ValueError, match="no running statistics"):
        freeze(BatchWhitening(3, track_running_stats=False))
    with pytest.raises(ValueError, match="'norm' are given a mask"):
        freeze(Wired(lambda m, x: m.norm(x, x[:, 0] > 0)))
    with pytest.raises(ValueError, match="'norm' are given a mask"):
        freeze(Wired(lambda m, x: m.norm(x, mask=None) if x.sum() else x), data=x)
    reading = Wired(lambda m, x: m.norm(x).view(-1, m.norm.num_features))
    for data, words in ((None, "may read an attribute"), (x, "The copy fails.*num_features")):
        with pytest.raises(ValueError, match=words):
            freeze(reading, data=data)


class Paths(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 1), BatchWhitening(3))


class Optional(Paths):
    def forward(self, x, other=None):
        return self.body[0](x) if other is True else self.body(x)


class Variadic(Paths):
    def forward(self, x, **options):
        return self.body[0](x) if "other" in options else self.body(x)


class Typed(Paths):
    def forward(self, x):
        return self.body[1](self.activated(self.body[0](x)))

    def activated(self, x):
        return x.relu() if torch.is_tensor(x) else x


@pytest.mark.parametrize("kind", [Optional, Variadic])
def test_a_path_that_the_trace_does_not_take(x, kind):
    old = trained(kind(), x)
    for data in (None, x):
        with pytest.warns(UserWarning, match="'body.1' were not merged"):
            new = freeze(old, data=data)
        assert_close(new(x, other=True).detach(), old(x, other=True).detach(), 1e-4)


def test_a_real_run_finds_the_branch_that_only_a_tensor_takes(x):
    old = trained(Typed(), x)
    for new in (freeze(old), freeze(old, data=x), freeze(old, check=False)):
        assert_predicts(new, old, x)

    def second_reader(m, x):
        h = m.conv(x)
        return m.norm(h) + (h if isinstance(h, torch.Tensor) else 0)

    with pytest.raises(ValueError, match="first differs at its output"):
        freeze(trained(Wired(second_reader), x))


def test_a_method_that_forward_calls_or_that_takes_no_input_does_not_stop_the_merge(x):
    class Staged(Paths):
        def forward(self, x):
            return self.features(x).mean()

        def features(self, x):
            return self.body(x)

        def width(self):
            return self.body[0].out_channels

    new = freeze(old := trained(Staged(), x))
    assert isinstance(new.body[1], nn.Identity)
    assert_close(new.features(x).detach(), old.features(x).detach(), 1e-4)


def test_a_layer_that_two_parts_share_is_not_merged(x):
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.usual, self.other = (
                Wired(lambda m, x: m.norm(m.conv(x))),
                Wired(lambda m, x: m.conv(x)),
            )
            self.other.conv = self.usual.conv

        def forward(self, x, other=False):
            return self.other(x) if other else self.usual(x)

    with pytest.warns(UserWarning, match="'usual.norm' were not merged"):
        new = freeze(old := trained(Either(), x), data=x)
    assert torch.equal(new(x, other=True), old(x, other=True))


def test_a_copy_that_gives_nan_is_refused(x, monkeypatch):
    old = trained(nn.Sequential(nn.Conv2d(3, 4, 1), BatchWhitening(4)), x)
    monkeypatch.setattr(Affine, "at", lambda self, point: np.full(4, np.nan))
    with pytest.raises(
        ValueError, match=r"first differs at the layer '1' \(BatchWhitening\), by inf"
    ):
        freeze(old)


@pytest.mark.parametrize("wrapper", [checkpoint_wrapper, offload_wrapper])
def test_a_wrapped_norm_is_not_kept(x, wrapper):
    old = trained(nn.Sequential(nn.Conv2d(3, 4, 1), wrapper(BatchWhitening(4))), x)
    for new in (freeze(old), freeze(old, data=x)):
        assert_stock(new)
        assert_predicts(new, old, x)


def test_a_layer_that_another_method_calls_is_not_merged(x):
    class Encoding(Paths):
        def __init__(self):
            super().__init__()
            self.head = Wired(lambda m, x: m.norm(m.conv(x)))

        def forward(self, x):
            return self.head(self.body(x))

        def encode(self, x):
            return self.body[0](x)

    with (
        pytest.warns(UserWarning, match="'body.1' were not merged: the class .* other methods"),
        pytest.warns(UserWarning, match="inside the parts of 'Encoding'"),
    ):
        new = freeze(old := trained(Encoding(), x))
    assert torch.equal(new.encode(x), old.encode(x))
    assert isinstance(new.head.norm, nn.Identity)
    assert_predicts(new, old, x)
