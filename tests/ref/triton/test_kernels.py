"""The Triton kernels: on a GPU if there is one, and otherwise interpreted."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import bwref
from bwref.torch import BatchWhitening
from tests.ref.triton import steps
from tests.support import fused, hard_inputs, oracle, passes_contract
from tests.support.oracle import DEFAULT, assert_close
from tests.support.passes_contract import Case

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:A batch of"),
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = [x for x in passes_contract.CASES if x.group_size > 1 and x.shape[x.axis] < 100]


@pytest.fixture(autouse=True)
def _numpy_reads_any_device(monkeypatch):
    monkeypatch.setattr(
        torch.Tensor, "__array__", lambda x, *a, **_: np.asarray(x.cpu().numpy(), *a)
    )


def convert(x):
    return torch.from_numpy(x).to(DEVICE)


@pytest.mark.parametrize(
    "case", [*CASES, Case((600, 20), group_size=16), Case((3, 8, 201), 1, 8)], ids=str
)
def test_contract(case):
    fused.check_contract(convert, case)


@settings(max_examples=6)
@given(case=fused.cases(most_rows=100, least_size=12), place=fused.placements())
def test_any_shape_stride_and_alignment(case, place):
    fused.check_contract(lambda x: convert(place(x)), case)


@pytest.mark.parametrize(("features", "size"), [(64, 64), (25, 10), (40, 32)])
def test_small_matrices(features, size):
    fused.check_small_matrices(convert, "itn-cor", features, size, 5)


# The default's small matrices are a kernel too. The other methods leave them to PyTorch, and ask of
# the kernels only a covariance that is accurate enough for the finest ridge.
FOR_ZCA = [hard_inputs.duplicated_columns, hard_inputs.unequal_scales, hard_inputs.large_mean]


@pytest.mark.parametrize(
    ("method", "check"),
    [*((DEFAULT, check) for check in hard_inputs.CHECKS), *(("zca", check) for check in FOR_ZCA)],
)
def test_hard_input(method, check):
    check(fused.whitener(convert, method), method, True)


# The interpreter rounds to bfloat16 wrongly.
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")
)
def test_the_module(rng, dtype):
    x, dy = (convert(100 * oracle.correlated(rng, (9, 20, 3, 3), 1)).to(dtype) for _ in range(2))
    module = BatchWhitening(20, momentum=None, group_size=8, device=DEVICE)
    assert bwref.kernels(x, axis=1).name == "triton"
    module(x / 0)
    y = module(x.requires_grad_())
    dx, d_weight = torch.autograd.grad(y, [x, module.weight], dy)
    assert y.dtype == dx.dtype == dtype
    with torch.no_grad():
        inferred = module.eval()(x)
    x, dy, y, dx, inferred = (
        np.asarray(each.detach().double()) for each in (x, dy, y, dx, inferred)
    )
    settings = {"axis": 1, "group_size": 8, "epsilon": 1e-5, "shrinkage": "auto"}
    expected, rounding = (
        oracle.whiten(x, "itn-cor", **settings),
        max(1e-4, 2 * torch.finfo(dtype).eps),
    )
    for output in (y, inferred):
        assert_close(output, expected, rounding)
    assert_close(d_weight, np.sum(dy * expected, axis=(0, 2, 3)), rounding)
    oracle.assert_gradient(dx, oracle.loss_near(x, dy, "itn-cor", **settings), x, 4 * rounding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(
    ("side", "features"), [(56, 64), (28, 128), (14, 256), (7, 512), (7, 2048)]
)
def test_a_step_has_16_kernels_and_10_passes_at_most(side, features, channels_last, dtype):
    shape = (256, features, side, side)
    launches, others = steps.listed(shape, dtype=dtype, channels_last=channels_last)
    moved = sum(x.nbytes for each in launches for x in each.arguments if torch.is_tensor(x))
    # Of x, this kernel reads one sample.
    moved -= sum(x.arguments[0].nbytes for x in launches if x.kernel.__name__ == "join_moments")
    passes = (moved + 8 * sum(others)) / (math.prod(shape) * dtype.itemsize)
    print(f"{shape}: {len(launches) + len(others)} kernels, {passes:.1f} passes")
    assert len(launches) + len(others) <= 16
    assert 8 <= passes <= 10


def test_the_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.ref.triton.steps", "1"]  # Each iteration adds to it.
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("sm_80") == result.stdout.count("sm_90") == 27


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


@pytest.mark.parametrize(("side", "taken"), [(28, True), (14, False), (7, False)])
def test_planes_that_would_be_stored_piecemeal_are_left_to_the_portable_passes(
    on_a_gpu, side, taken
):
    assert (bwref.kernels(torch.empty(2, 64, side, side), axis=1).name == "triton") == taken
    assert bwref.kernels(torch.empty(2, side, side, 64)).name == "triton"


def test_rocm_gets_the_portable_passes(on_a_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    found = bwref.kernels(torch.empty(20, 64))
    assert found.name.startswith("portable")
    assert "ROCm" in found.reason
