"""The compiled passes, on every instruction set. The sanitizers run this file too."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import bwref
from bwref._batch import step
from bwref._batch.running import initial_state
from bwref._batch.settings import Settings
from bwref.internal import namespace_of
from tests.support import fused, hard_inputs, oracle, passes_contract, random_layers
from tests.support.oracle import DEFAULT, METHODS, assert_close
from tests.support.strategies import degenerate_batches

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("case", [*passes_contract.CASES, *fused.LARGE], ids=str)
def test_contract(case):
    fused.check_contract(np.asarray, case)


@given(case=fused.cases(), place=fused.placements())
def test_any_shape_stride_and_alignment(case, place):
    fused.check_contract(place, case)


@pytest.mark.parametrize("method", ["itn", "itn-cor"])
@given(features=st.integers(2, 100), size=st.integers(2, 70), iterations=st.integers(1, 6))
def test_small_matrices(method, features, size, iterations):
    fused.check_small_matrices(np.asarray, method, features, size, iterations)


@pytest.mark.parametrize("check", hard_inputs.CHECKS)
@pytest.mark.parametrize("method", METHODS)
def test_hard_input(method, check):
    check(fused.whitener(np.asarray, method), method, True)


@pytest.mark.parametrize("method", [DEFAULT, "zca"])
@given(x=degenerate_batches(st.sampled_from([32, 1500]), st.sampled_from([16, 64])))
def test_degenerate_batches(method, x):
    hard_inputs.assert_bounded(x, *fused.whitener(np.asarray, method)(x))


def test_sorted_data_and_an_outlier_in_the_first_row(rng):
    x = (rng.normal(size=(20_000, 4)) + np.linspace(0, 1e3, 20_000)[:, None] * [0, 0, 1, 1]).astype(
        "float32"
    )
    x[0, 0] = 1e5
    covariance, expected = bwref.moments(x).covariance[0], oracle.covariance_of(x)
    scale = np.sqrt(np.outer(*[np.diag(expected)] * 2))
    assert_close(covariance / scale, expected / scale, 1e-5)


def test_the_bits_do_not_depend_on_the_threads(rng):
    x, dy = rng.normal(size=(2, 20_000, 128)).astype("float32")

    def run(threads):
        with threadpool_limits(threads):
            y, pullback = bwref.whiten_vjp(x, "itn", group_size=64)
            return y.tobytes(), pullback(dy).tobytes()

    assert len({run(threads) for threads in (1, 2, 2, 5)}) == 1


def test_bytes_off_a_floats_alignment(rng):
    x = oracle.correlated(rng, (50, 8)).astype("float32")
    moved = np.frombuffer(b"\0" + x.tobytes(), "float32", offset=1).reshape(x.shape)
    assert_close(bwref.whiten(moved, "itn"), oracle.whiten(x, "itn"), 1e-5)


def test_the_pullback_outlives_a_change_of_the_input(rng):
    x, dy = (oracle.correlated(rng, (50, 8)).astype("float32") for _ in range(2))
    _, pullback = bwref.whiten_vjp(buffer := x.copy(), "itn")
    buffer[:] = 0
    oracle.assert_gradient(pullback(dy), oracle.loss_near(x, dy, "itn"), x, 1e-4)


def test_all_cores_work_where_the_blas_has_no_setting_for_threads(monkeypatch, rng):
    from bwref._passes.cpu import library, on_numpy

    monkeypatch.setattr(on_numpy, "_blas", list)  # as with Apple's Accelerate
    monkeypatch.setattr("os.cpu_count", lambda: 5)
    with mock.patch.object(library.Call, "run", autospec=True, side_effect=library.Call.run) as run:
        bwref.whiten(rng.normal(size=(50, 4)).astype("float32"), "itn")
    assert {call.args[3] for call in run.call_args_list} == {5}


@given(random_layers.generators, st.integers(2, 150), st.sampled_from([2, 5, 16, 24, 64]))
def test_a_chained_step_runs_algorithm_1(rng, features, size):
    chosen = {"method": "itn-cor", "group_size": size, "shrinkage": "auto"}
    settings, weight = Settings(**chosen, momentum=0.5), np.ones(features, "float32")
    xp = namespace_of(weight)
    states = [initial_state(xp, settings.groups_of(features), weight)]

    def train(x, dy):
        primals = (x, weight, 0 * weight)
        chained = step.plan_for(xp, settings, *primals, None, states[0])._chained(
            primals, states[0]
        )
        y, *state, _, packed = chained.forward(*primals, *states[0])
        states.append(bwref.RunningState(*state))
        dx, d_weight, d_bias, _ = chained.backward(*primals, packed, dy)
        assert_close(d_weight, np.sum(dy * y, axis=0, dtype=float), 1e-4)
        assert_close(d_bias, np.sum(dy, axis=0, dtype=float), 1e-4)
        return y, dx

    def infer(x):
        return step.infer(xp, settings, x, None, None, states[-1])

    random_layers.assert_runs_algorithm_1(rng, features, chosen, train, infer)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_threads_of_its_own(monkeypatch, rng):
    monkeypatch.setattr("bwref._passes.cpu.on_numpy._threads", lambda: 3)
    x = oracle.correlated(rng, (20_000, 64)).astype("float32")
    expected = bwref.moments(x).covariance
    if not (child := os.fork()):
        os._exit(int(not np.array_equal(bwref.moments(x).covariance, expected)))
    assert os.waitpid(child, 0)[1] == 0
    assert_close(expected[0], oracle.covariance_of(x), 1e-5)
