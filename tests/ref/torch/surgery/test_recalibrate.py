import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DataLoader, TensorDataset

from bwref.torch import BatchWhitening, recalibrate
from tests.ref.torch.surgery.networks import (
    assert_state,
    network,
)
from tests.support import oracle
from tests.support.oracle import assert_close

FORMS = {
    "tensor": lambda x, y: x,
    "float64 array": lambda x, y: x.double().numpy(),
    "labelled": lambda x, y: (x, y),
    "dict": lambda x, y: {"input": x, "labels": y},
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 7),
    "generator": lambda x, y: (((part,), None) for part in x.split([1, 0, 39])),
}


@pytest.mark.parametrize("form", FORMS)
def test_recalibrate_takes_the_datas_statistics(x, form):
    for norm in (nn.BatchNorm2d(3), BatchWhitening(3)):
        model = nn.Sequential(nn.Dropout(), norm)
        recalibrate(model, FORMS[form](x, torch.arange(40)), batch_size=9)
        rows = x.movedim(1, -1).reshape(-1, 3).double()
        mean, spread, *_ = norm.buffers()
        assert_close(mean, rows.mean(0), 1e-6)
        covariance = oracle.covariance_of(rows)[None] + 1e-5 * np.eye(3)
        assert_close(spread, rows.var(0) if spread.ndim == 1 else covariance, 1e-5)
        assert all(each.training for each in model.modules())


def test_later_norms_see_the_inputs_of_inference(x):
    model = network(x, BatchWhitening)
    recalibrate(model, x := 3 * torch.randn(2000, 3, 6, 6), batch_size=250)
    assert_close(model[-1].running_var, model[:-1](x).detach().var(0), 2e-2)


def test_recalibrate_follows_a_mask(x):
    mask, norm = torch.arange(40) < 25, BatchWhitening(3)
    recalibrate(norm, {"input": x.masked_fill(~mask[:, None, None, None], np.nan), "mask": mask})
    assert_close(norm.running_mean, x[:25].mean((0, 2, 3)), 1e-5)


def test_a_frozen_norm_keeps_its_statistics(x):
    model = network(x).train()
    before = copy.deepcopy(model[1].eval().state_dict())
    with pytest.warns(UserWarning, match="while the module trains: '1'"):
        recalibrate(model, x)
    assert_state(model[1], before)


def test_a_failed_recalibration_changes_nothing(x):
    model = network(x, BatchWhitening).train()
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(ValueError, match="in batch 2"):
        recalibrate(model, [x, x / 0])
    assert_state(model, before)
    assert torch.equal(seed, torch.get_rng_state())
    assert not any(each._forward_pre_hooks or not each.training for each in model.modules())


def test_a_tuple_of_batches_is_not_taken_for_labels_in_silence(x):
    with pytest.warns(UserWarning, match="or the batches as a list"):
        recalibrate(BatchWhitening(3), x.chunk(2))
    recalibrate(module := BatchWhitening(3), x.split(7))
    assert_close(module.running_mean, x.mean((0, 2, 3)), 1e-5)


def test_two_inputs_a_wrapper_and_a_sparse_buffer(x):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.edges = BatchWhitening(3), nn.Buffer(torch.eye(3).to_sparse())

        def forward(self, a, b):
            return self.norm(a + b)

    for wrapper in (nn.DataParallel, checkpoint_wrapper):
        recalibrate(wrapper(model := Sum()), [(x, 2 * x, torch.arange(40))])
        assert_close(model.norm.running_mean, 3 * x.mean((0, 2, 3)), 1e-5)


def test_a_norm_whose_tracking_was_turned_off_keeps_its_statistics(x):
    model = network(x)
    model[1].track_running_stats, before = False, copy.deepcopy(model[1].state_dict())
    with pytest.warns(UserWarning, match="are frozen.*: '1'"):
        recalibrate(model, x)
    assert_state(model[1], before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantization_observers_stay_as_they_were(x):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), BatchWhitening(4))
    model[0].qconfig = torch.ao.quantization.get_default_qat_qconfig("onednn")
    model = torch.ao.quantization.prepare_qat(model)
    before = copy.deepcopy(model[0].state_dict())
    recalibrate(model, x)
    assert_state(model[0], before)
    assert_close(model[1].running_mean, model[0](x).detach().mean((0, 2, 3)), 1e-5)


def test_a_buffer_that_a_call_replaces_is_put_back(x):
    class Counting(nn.Sequential):
        def forward(self, x):
            self.calls = self.calls + 1
            return super().forward(x)

    model = Counting(BatchWhitening(3))
    model.calls = nn.Buffer(torch.zeros(()))
    recalibrate(model, x)
    assert model.calls == 0


def test_an_averaged_model_takes_the_inputs_of_its_module():
    class Difference(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, first, second):
            return self.norm(first - second)

    a, b, labels = torch.randn(3, 40, 3)
    for data in ((a, b), {"first": a, "second": b}, [(a, b, labels)], [((a, b), labels)]):
        averaged = torch.optim.swa_utils.AveragedModel(Difference())
        recalibrate(averaged, data)
        assert_close(averaged.module.norm.running_var, (a - b).var(0), 1e-5)
