"""PyTorch's tools for batch norms work on the modules, or fail loudly."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import fusion
from torch.optim import swa_utils

from bwref.torch import BatchWhitening, InstanceWhitening, SwitchableWhitening
from tests.ref.torch.hugging_face import from_pretrained
from tests.support import family, oracle
from tests.support.oracle import assert_close

each_kind = pytest.mark.parametrize("kind", [BatchWhitening, SwitchableWhitening])


@pytest.fixture
def x(rng):
    return torch.tensor(oracle.correlated(rng, (8, 6, 30), 1), dtype=torch.float32)


def by_the_batch(kind, x):
    x = x.movedim(1, -1).numpy()
    y = oracle.layer(x, "itn-cor", epsilon=1e-5) if kind is BatchWhitening else family.switchable(x)
    return np.moveaxis(y, -1, 1)


@each_kind
def test_the_positional_arguments_are_a_batch_norms(kind, x):
    module = kind(6, 1e-5, 0.1, True, False, "cpu", torch.float64).eval()
    assert (module.running_mean, module.weight.dtype) == (None, torch.float64)
    assert_close(module(x).detach(), by_the_batch(kind, x), 1e-4)


@each_kind
def test_update_bn(kind, x):
    module = kind(6)
    module(100 * x)
    swa_utils.update_bn([x - 1, x + 1], averaged := swa_utils.AveragedModel(module))
    assert_close(averaged.eval()(x).detach(), by_the_batch(kind, x), 1e-4)
    assert averaged.module.momentum == "auto"


@each_kind
def test_an_average_of_the_buffers_still_loads(kind, x):
    module = kind(6, momentum=1.0)
    average = swa_utils.get_ema_multi_avg_fn(0.5)
    averaged = swa_utils.AveragedModel(module, multi_avg_fn=average, use_buffers=True)
    for shift in (-1, 1):
        module(x + shift)
        averaged.update_parameters(module)
    (fresh := kind(6)).load_state_dict(averaged.module.state_dict())
    assert_close(fresh.eval()(x).detach(), by_the_batch(kind, x), 1e-4)


@each_kind
def test_a_helper_that_freezes_batch_norms(kind, x):
    module = kind(6)
    if isinstance(module, nn.modules.batchnorm._BatchNorm):  # as Lightning's does
        module.track_running_stats = False
    assert_close(module(x).detach(), by_the_batch(kind, x), 1e-4)
    assert not module.running_mean.any()


@each_kind
def test_torch_func_removes_the_statistics(kind, x):
    module = torch.func.replace_all_batch_norm_modules_(kind(6))
    assert not [key for key in module.state_dict() if "running" in key]
    assert_close(torch.func.vmap(module)(x[None])[0].detach(), by_the_batch(kind, x), 1e-4)
    with pytest.raises(AttributeError, match="synchronized=True"):
        nn.SyncBatchNorm.convert_sync_batchnorm(module)


@each_kind
@pytest.mark.parametrize(
    "tool",
    [
        nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda norm: fusion.fuse_conv_bn_eval(nn.Conv1d(6, 6, 1).eval(), norm),
        lambda norm: fusion.fuse_linear_bn_eval(nn.Linear(6, 6).eval(), norm),
        lambda norm: setattr(norm, "running_var", torch.ones(6)),
    ],
)
def test_a_tool_that_would_drop_the_whitening_is_refused(kind, tool):
    with pytest.raises(AttributeError, match=r"`synchronized=True`.*`bwref\.torch\.freeze`"):
        tool(kind(6).eval())


@each_kind
def test_the_fuser_of_torch_fx_keeps_the_whitening(kind, x):
    model = nn.Sequential(nn.Conv1d(6, 6, 1), kind(6, momentum=1.0))
    model(x)
    assert torch.equal(fuse(model.eval())(x), model(x))


@pytest.mark.parametrize("wrapper", [checkpoint_wrapper, offload_wrapper])
@pytest.mark.parametrize("kind", [BatchWhitening, InstanceWhitening, SwitchableWhitening])
def test_a_copy_of_a_wrapper_is_a_wrapper(kind, wrapper):
    wrapped = wrapper(kind(6))
    assert list(map(type, copy.deepcopy(wrapped).modules())) == [type(wrapped), kind]


def narrow(module):
    """What mixed precision in FSDP and DistributedDataParallel does."""
    for buffer in module.buffers():
        buffer.data = buffer.to(torch.bfloat16 if buffer.is_floating_point() else buffer.dtype)
    return module


@each_kind
def test_buffers_cast_behind_the_modules_back_keep_their_digits(kind, x):
    (source := kind(6, momentum=1.0, method="zca"))(x)
    y, state = source.eval()(x), source.state_dict()
    assert torch.equal(narrow(copy.deepcopy(source))(x), y)
    saved = narrow(copy.deepcopy(source)).state_dict()
    assert torch.equal(saved["running_covariance"], source.running_covariance)
    (loaded := narrow(kind(6, method="zca"))).load_state_dict(state)
    assert torch.equal(loaded.eval()(x), y)
    (written := narrow(copy.deepcopy(source))).running_mean.fill_(3)
    assert written.state_dict()["running_mean"].tolist() == [3] * 6


@pytest.mark.parametrize("lacks_the_layer", [True, False])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (BatchWhitening, {"recovery": "coloring"}),
        (InstanceWhitening, {}),
        (SwitchableWhitening, {}),
    ],
)
def test_hugging_face_initializes_only_what_is_missing(
    kind, arguments, lacks_the_layer, monkeypatch
):
    state = kind(6, **arguments).state_dict()
    if not lacks_the_layer:
        state = {key: x if "method" in key else x + 2 for key, x in state.items()}
    module = kind(6, device="meta", **arguments)
    from_pretrained(module, {} if lacks_the_layer else state, monkeypatch)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
