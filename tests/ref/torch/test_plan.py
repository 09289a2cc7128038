"""A step decides once, and is short. These count calls, so the machine's load plays no part."""

import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import bwref
from bwref._batch import step as plan
from bwref._passes.cpu import library
from bwref.torch import BatchWhitening, InstanceWhitening, SwitchableWhitening
from tests.support import oracle
from tests.support.oracle import DEFAULT, assert_close

PACKAGE = Path(bwref.__file__).parent


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.delenv("BWREF_KERNELS", raising=False)
    monkeypatch.setattr(plan, "_plans", {})


def stacks_of(function):
    """For each Python call that ``function`` makes, the code on the stack, innermost first."""
    stacks = []

    def record(frame, event, _):
        if event == "call":
            stacks.append([])
            while frame:
                stacks[-1].append(frame.f_code)
                frame = frame.f_back

    before = sys.getprofile()
    sys.setprofile(record)
    try:
        function()
    finally:
        sys.setprofile(before)
    return stacks


def test_a_step_makes_300_calls_at_most_and_is_7_frames_from_its_first_product():
    module, x, dy = BatchWhitening(128), torch.randn(64, 128).requires_grad_(), torch.randn(64, 128)
    module(x).backward(dy)
    stacks = stacks_of(lambda: module(x).backward(dy))
    assert len(stacks) <= 300

    first = next(stack for stack in stacks if stack[0] is library.Call.run.__code__)
    ours = [code.co_name for code in first if Path(code.co_filename).is_relative_to(PACKAGE)]
    assert len(ours) <= 7, ours


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [BatchWhitening, InstanceWhitening, SwitchableWhitening])
def test_an_activation_in_place_adds_no_copy_to_the_backward_pass(kind, training, layout):
    module = kind(6, group_size=4).train(training)
    x = torch.randn(4, 6, 3, 3).contiguous(memory_format=layout).requires_grad_()
    y = module(x).relu_()
    assert y.grad_fn.name() == "ReluBackward0"  # For a view it is a strided copy around that.
    assert y.is_contiguous(memory_format=layout)
    dy = torch.randn_like(y)
    [found], [expected] = (torch.autograd.grad(each, x, dy) for each in (y, module(x).relu()))
    assert torch.equal(found, expected)


def test_a_plan_is_reused_until_the_settings_the_shape_or_the_switch_change(rng, monkeypatch):
    module, real = BatchWhitening(6, momentum=0.1), library.Call.run

    def step(rows):
        """Check a step on a new batch. Return whether it made a plan, and whether it ran C++."""
        x = torch.tensor(oracle.correlated(rng, (rows, 6)), dtype=torch.float32)
        mean = module.running_mean.lerp(x.mean(0), module.momentum)
        with (
            mock.patch.object(plan, "choose", wraps=plan.choose) as choose,
            mock.patch.object(library.Call, "run", autospec=True, side_effect=real) as run,
        ):
            y = module(x).detach()
        assert_close(y, oracle.layer(x, DEFAULT, epsilon=1e-5), 1e-4)
        assert_close(module.running_mean, mean, 1e-5)
        return choose.called, run.called

    assert [step(40), step(40)] == [(True, True), (False, True)]
    module.momentum = 0.75
    step(40)
    assert [step(30), step(40)] == [(True, True), (False, True)]
    monkeypatch.setenv("BWREF_KERNELS", "portable")
    assert [step(40), step(40)] == [(True, False), (False, False)]


def test_the_output_dies_with_its_last_user():
    y = BatchWhitening(6)(torch.randn(20, 6, requires_grad=True))
    loss, alive = y.sum(), weakref.ref(y.untyped_storage())
    del y
    assert alive() is None
    loss.backward()


def test_half_precision_runs_the_kernels_too(rng):
    x = torch.tensor(oracle.correlated(rng, (40, 6))).bfloat16().requires_grad_()
    with mock.patch.object(library.Call, "run", autospec=True, side_effect=library.Call.run) as run:
        (y := BatchWhitening(6)(x)).square().sum().backward()
    assert (run.call_count, y.dtype, x.grad.dtype) == (2, torch.bfloat16, torch.bfloat16)
    assert_close(y.detach().float(), oracle.layer(x.detach().float(), epsilon=1e-5), 1e-2)
