"""The default modules ignore the features' units, and a state names its method."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from bwref.torch import BatchWhitening, InstanceWhitening, SwitchableWhitening, convert
from tests.ref.torch.hugging_face import from_pretrained
from tests.support import oracle
from tests.support.oracle import assert_close

KINDS = [BatchWhitening, InstanceWhitening, SwitchableWhitening]
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def x(rng):
    return torch.tensor(oracle.correlated(rng, (8, 6, 30), 1), dtype=torch.float32)


def converted(features, momentum):
    return convert(nn.BatchNorm1d(features), momentum=momentum)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*KINDS, converted])
def test_no_output_depends_on_a_features_unit(kind, seed):
    rng = np.random.default_rng(seed)
    features = int(rng.integers(2, 20))
    x = torch.tensor(oracle.correlated(rng, (8, features, 40), 1), dtype=torch.float32)
    # Every deviation is at least 1, so that ε is negligible.
    x = x / x.std(2).amin(0)[:, None]
    units = torch.tensor(10 ** rng.uniform(0, 8, (features, 1)), dtype=torch.float32)

    def outputs(x):
        module = kind(features, **{} if kind is InstanceWhitening else {"momentum": 1.0})
        return torch.stack([module(x), module.eval()(x[:3]).repeat(3, 1, 1)[:8]]).detach()

    assert_close(outputs(units * x), outputs(x), 1e-3)


def test_small_inputs_fare_as_in_a_batch_norm(x):
    x = x[:, :1] / 1000
    assert_close(BatchWhitening(1)(x).detach(), nn.BatchNorm1d(1)(x).detach(), 1e-4)


def test_the_default_eps_follows_the_method():
    module, given = BatchWhitening(6), BatchWhitening(6, 0.5)
    assert (module.method, module.eps) == ("itn-cor", 1e-5)
    module.method = given.method = "ZCA"
    assert (module.method, module.eps, given.eps) == ("zca", 1e-3, 0.5)
    BatchWhitening(6, method="zca").load_state_dict(module.state_dict())


@each_kind
@pytest.mark.parametrize(
    ("stored", "own"), [("zca", None), (None, "itn"), ("itn", "zca"), ("itn", None)]
)
def test_a_state_of_another_method_is_refused(kind, stored, own):
    model = nn.Sequential(kind(6, method=own))
    before = copy.deepcopy(model.state_dict())
    other = nn.Sequential(kind(6, method=stored)).state_dict()
    other = {key: x if "method" in key else x + 1 for key, x in other.items()}
    with pytest.raises(RuntimeError, match=f"0: .*with `method='{stored or 'itn-cor'}'"):
        model.load_state_dict(other, strict=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@each_kind
@pytest.mark.parametrize(("stored", "own"), [(7, 5), (5, 7)])
def test_a_state_of_other_iterations_is_refused(kind, stored, own, monkeypatch):
    (source := kind(6)).iterations = stored
    state = {key: x.bfloat16().float() for key, x in source.state_dict().items()}
    words = f"Build the layer with `iterations={stored}`"
    with pytest.raises(RuntimeError, match=words):
        kind(6, iterations=own).load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match=words):
        from_pretrained(kind(6, iterations=own, device="meta"), state, monkeypatch)
    kind(6, iterations=stored).load_state_dict(state)
    other = kind(6, method="zca", iterations=stored).state_dict()
    kind(6, method="zca", iterations=own).load_state_dict(other)  # ZCA takes no steps.


@each_kind
def test_a_part_of_a_state_does_not_change_the_method(kind):
    module = kind(6)
    statistics = {key: x + 1 for key, x in module.state_dict().items() if "running" in key}
    own = module.state_dict()
    for state in ({}, nn.BatchNorm1d(6).state_dict(), statistics, own, own | statistics):
        module.load_state_dict(state, strict=False)
        assert module.method == "itn-cor"


def test_parameters_alone_could_be_an_old_state():
    module = InstanceWhitening(6)
    parameters = {key: x + 1 for key, x in module.named_parameters()}
    with pytest.raises(RuntimeError, match="name no method"):
        module.load_state_dict(parameters, strict=False)
    module.load_state_dict(module.state_dict() | parameters)
    assert module.bias.tolist() == [1] * 6


def test_a_module_that_stored_nothing_goes_by_the_metadata():
    module, old = InstanceWhitening(6, affine=False), nn.Module().state_dict()
    with pytest.raises(RuntimeError, match=r"Missing key.*method_itn_cor"):
        module.load_state_dict(dict(old))
    with pytest.raises(RuntimeError, match="name no method"):
        module.load_state_dict(old)
    InstanceWhitening(6, affine=False, method="itn").load_state_dict(old)
