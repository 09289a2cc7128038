"""The compiled passes within PyTorch and JAX. The modules' own suites run on them too."""

from unittest import mock

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import bwref
from bwref._passes.cpu import library
from bwref.torch import BatchWhitening
from tests.support import fused, hard_inputs, oracle, passes_contract
from tests.support.oracle import DEFAULT, assert_close

jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture
def x(rng):
    return oracle.correlated(rng, (40, 6)).astype("float32")


def whiten(x):
    return bwref.whiten(x, "itn", iterations=2)


CASES = [*passes_contract.CASES, *fused.LARGE]


# The kernels are those of `test_numpy`. JAX compiles each call, so it gets each kind of call once.
@pytest.mark.parametrize(
    ("library", "case"),
    [
        *(("torch", case) for case in CASES),
        *(pytest.param("jax", CASES[i], marks=pytest.mark.slow) for i in (5, 7, 12)),
    ],
    ids=str,
)
def test_contract(library, case):
    convert = torch.asarray if library == "torch" else jnp.asarray
    with mock.patch.dict("os.environ", BWREF_KERNELS="cpu"):
        fused.check_contract(convert, case)


@given(case=fused.cases(), place=fused.placements())
def test_any_shape_stride_and_alignment(instruction_set, case, place):
    fused.check_contract(lambda x: torch.from_numpy(place(x)), case)


@jax.jit
def step_on_jax(x, dy):
    y, pullback = jax.vjp(lambda x: bwref.whiten(x, DEFAULT, epsilon=hard_inputs.EPSILON), x)
    return y, *pullback(dy)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A batch of")
@pytest.mark.parametrize("check", hard_inputs.CHECKS)
def test_hard_input_where_xla_has_the_small_matrices(check):
    def whiten(x, dy=None):
        dy = np.random.default_rng(2).normal(size=x.shape) if dy is None else dy
        return jax.device_get(step_on_jax(np.float32(x), np.float32(dy)))

    check(whiten, DEFAULT, wide=False)


def test_a_step_is_two_calls_on_pytorchs_threads_and_saves_no_copy(rng):
    x = torch.randn(64, 8, 8, 32).permute(0, 3, 1, 2).requires_grad_()
    saved, before = [], torch.get_num_threads()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    torch.set_num_threads(3)
    watching = mock.patch.object(library.Call, "run", autospec=True, side_effect=library.Call.run)
    with watching as run, hooks:
        BatchWhitening(32)(x).sum().backward()
    torch.set_num_threads(before)
    assert [call.args[3] for call in run.call_args_list] == [3] * 2
    batches = {each.data_ptr() for each in saved if each.ndim > 1}
    assert batches == {x.data_ptr()}
    assert sum(each.numel() for each in saved if each.ndim == 1) < 20 * 32 * 32  # small matrices


@pytest.mark.parametrize("group_size", [None, 3, 4], ids=["whole", "equal", "ragged"])
def test_a_batched_upstream_gradient(x, group_size):
    tensor, dys = torch.tensor(x, requires_grad=True), torch.randn(2, 40, 6)
    settings = {"iterations": 2, "group_size": group_size}
    y = bwref.whiten(tensor, "itn", **settings)
    [legacy] = torch.autograd.grad(y, tensor, dys, is_grads_batched=True, retain_graph=True)
    mapped = torch.func.vmap(lambda dy: torch.autograd.grad(y, tensor, dy)[0])(dys)
    for dxs in (legacy, mapped):
        loss = oracle.loss_near(x, dys[1].numpy(), "itn", **settings)
        oracle.assert_gradient(dxs[1], loss, x, 1e-4)


@pytest.mark.parametrize("method", [DEFAULT, "zca"])
def test_second_derivatives_reach_the_weights(x, method):
    def penalty_gradients(dtype):
        module = BatchWhitening(6, method=method, group_size=4, dtype=dtype)
        tensor, mask = torch.tensor(x, dtype=dtype, requires_grad=True), torch.arange(40) % 5 > 0
        [dx] = torch.autograd.grad(module(tensor, mask).sin().sum(), tensor, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [tensor, *module.parameters()])

    # In float64 the portable passes run, which other tests hold to finite differences.
    for pair in zip(*map(penalty_gradients, (torch.float32, torch.float64)), strict=True):
        assert_close(*pair, 1e-3)


def test_tensors_whose_memory_does_not_hold_their_values(x):
    negated = torch.complex(torch.tensor(x), torch.tensor(-x)).conj().imag
    assert_close(whiten(negated), oracle.whiten(x, "itn", iterations=2), 1e-5)
    with FlopCounterMode(display=False) as counter:
        whiten(real := torch.tensor(x))
    assert counter.get_total_flops() >= 4 * 40 * 6 * 6
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert whiten(real).shape == x.shape


def test_a_change_of_the_input_before_the_backward_pass_is_refused(x):
    hidden = torch.tensor(x, requires_grad=True) + 0
    y = whiten(hidden)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.slow
def test_jax_runs_compiled_code_on_one_cpu_and_nowhere_else(x):
    step = jax.jit(jax.value_and_grad(lambda x: jnp.sin(whiten(x)).sum()))
    calls = step.lower(x).compile().as_text().count('custom_call_target="bwref_')
    # Four passes, with a program between the first two and between the last two.
    assert calls == (6 if jax.__version_info__ >= (0, 10) else 0)
    assert "bwref_" not in step.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    exported = jax.export.export(step)(x)
    assert "bwref_" not in exported.mlir_module()
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    spread = jax.jit(
        step, in_shardings=jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    )
    assert "bwref_" not in spread.lower(x).as_text()
    for function in (step, exported.call, spread):
        loss = lambda x: np.sin(oracle.whiten(x, "itn", iterations=2)).sum()  # noqa: E731
        oracle.assert_gradient(function(x)[1], loss, x, 1e-4)


@pytest.mark.slow
def test_jax_without_jit(x):
    with jax.disable_jit():
        assert_close(whiten(jnp.asarray(x)), oracle.whiten(x, "itn", iterations=2), 1e-5)


@pytest.mark.slow
def test_many_passes_at_once_on_xlas_threads_give_the_same_bits(rng):
    xs = list(rng.normal(size=(4, 4096, 64)).astype("float32"))
    together = jax.jit(lambda xs: [whiten(x) for x in xs])
    assert len({np.asarray(together(xs)).tobytes() for _ in range(20)}) == 1
    assert_close(together(xs)[3], oracle.whiten(xs[3], "itn", iterations=2), 1e-5)


@pytest.mark.slow
def test_a_pass_can_be_transposed(x):
    matrix = x[:6]
    [dx] = jax.linear_transpose(lambda x: bwref.color(x, matrix), x)(jnp.asarray(x))
    assert_close(dx, np.float64(x) @ matrix, 1e-5)
