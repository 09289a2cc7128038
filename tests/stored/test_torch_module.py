"""What the PyTorch module stored still gives its recorded outputs."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import bwref.torch
from tests.ref.torch.hugging_face import from_pretrained
from tests.stored.modules import EXPECTED, FOLDER, each_stored
from tests.support.oracle import DATA, assert_close


@each_stored
def test_a_state_dict(name, settings):
    module = bwref.torch.BatchWhitening(10, **settings).eval()
    module.load_state_dict(torch.load(FOLDER / f"{name}.pt"))
    assert_close(module(torch.tensor(EXPECTED["x"])).detach(), EXPECTED[f"torch-{name}"], 1e-5)
    assert module.num_batches_tracked == 6


def test_a_pickled_module_infers_and_trains():
    module, x = torch.load(FOLDER / "module.pt", weights_only=False), torch.tensor(EXPECTED["x"])
    assert_close(module(x).detach(), EXPECTED["torch-whitening-coloring"], 1e-5)
    assert_close(bwref.torch.freeze(module)(x).detach(), EXPECTED["torch-whitening-coloring"], 1e-5)
    module.train()(x)
    assert module.num_batches_tracked == 7


# The modules of version 0.1 with their default settings, whose method was "itn".

DEFAULTS = DATA / "defaults"
OUTPUTS = np.load(DEFAULTS / "torch_expected.npz")
KINDS = {
    "batch": bwref.torch.BatchWhitening,
    "instance": bwref.torch.InstanceWhitening,
    "group": partial(bwref.torch.GroupWhitening, groups=3),
    "switchable": bwref.torch.SwitchableWhitening,
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def old_state(kind):
    return torch.load(DEFAULTS / "torch_states.pt")[kind]


def assert_old_outputs(module, kind):
    x = torch.tensor(OUTPUTS["x"])
    assert module.method == "itn"
    assert_close(module.eval()(x).detach(), OUTPUTS[kind], 1e-5)
    assert_close(copy.deepcopy(module).train()(x).detach(), OUTPUTS[f"{kind}-training"], 1e-5)


@each_kind
def test_an_old_default_state_keeps_its_outputs_when_saved_again(kind):
    state = old_state(kind)
    for _ in range(2):
        module = KINDS[kind](6, method="itn")
        module.load_state_dict(state)
        assert_old_outputs(module, kind)
        state = {key: torch.tensor(x.numpy()) for key, x in module.state_dict().items()}
        assert "method_itn" in state


@each_kind
def test_an_old_default_pickle(kind):
    module = torch.load(DEFAULTS / "torch_modules.pt", weights_only=False)[kind]
    assert_old_outputs(module, kind)
    assert_old_outputs(pickle.loads(pickle.dumps(module)), kind)
    (fresh := KINDS[kind](6, method="itn")).load_state_dict(module.state_dict())
    assert_old_outputs(fresh, kind)


@each_kind
def test_an_old_state_assigned_on_the_meta_device(kind):
    module = KINDS[kind](6, device="meta", method="itn")
    module.load_state_dict(old_state(kind), assign=True)
    assert_old_outputs(module.to("cpu"), kind)


@pytest.mark.parametrize("kind", ["batch", "switchable"])
@pytest.mark.parametrize("record", [{}, {"method_itn": torch.zeros(())}])
def test_an_old_state_laid_over_the_modules_own(kind, record):
    default, module = KINDS[kind](6), KINDS[kind](6, method="itn")
    with pytest.raises(RuntimeError, match="`method='itn'`"):
        default.load_state_dict(default.state_dict() | old_state(kind) | record)
    module.load_state_dict(module.state_dict() | old_state(kind) | record)
    assert_old_outputs(module, kind)


@pytest.mark.parametrize("kind", ["batch", "instance", "switchable"])
def test_an_old_state_is_refused_by_the_new_default(kind):
    with pytest.raises(RuntimeError, match=r"version 0\.1.*`method='itn'`"):
        KINDS[kind](6).load_state_dict(old_state(kind), strict=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_old_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save(old_state("batch"), checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match=r"Missing key.*method_itn_cor"):
        checkpoint.load(KINDS["batch"](6).state_dict(), checkpoint_id=tmp_path)
    module = KINDS["batch"](6, method="itn")
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=True)
    checkpoint.load(module.state_dict(), checkpoint_id=tmp_path, planner=planner)
    assert_old_outputs(module, "batch")


@pytest.mark.parametrize("kind", ["batch", "instance", "switchable"])
def test_an_old_hugging_face_checkpoint(kind, monkeypatch):
    with pytest.raises(ValueError, match="`method='itn'`"):
        from_pretrained(KINDS[kind](6, device="meta"), old_state(kind), monkeypatch)
    module = KINDS[kind](6, device="meta", method="itn")
    assert_old_outputs(from_pretrained(module, old_state(kind), monkeypatch), kind)
