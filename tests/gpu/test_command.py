"""The logic of `python -m tests.gpu`, on a CPU."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import keras
import pytest

from bwkeras import layers
from tests.benchmarks.contenders import engine
from tests.gpu import checks, report, times


def command(tmp_path, *arguments):
    line = [sys.executable, "-m", "tests.gpu", "--out", tmp_path / "report.md", *arguments]
    result = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True)
    return result.returncode, (tmp_path / "report.md").read_text("utf-8")


@pytest.mark.slow
def test_it_checks_and_times_on_every_framework(tmp_path):
    status, text = command(tmp_path, "--cpu")
    assert status == 0, text
    assert "incomplete" not in text
    on_torch = (len(checks.LAYERS) + 2) * len(checks.PRECISIONS)
    assert text.split("## Times")[0].count("| passed |") == 4 + 2 + on_torch
    assert all(each in text for each in ("without XLA", "| inference", "| bwref.torch |"))
    assert text.count("| 4×8×8×8 |") == 3
    assert "| ResNet-18" in text


@pytest.mark.slow
@pytest.mark.skipif(engine.GPU is not None, reason="there is a GPU")
def test_without_a_gpu_nothing_counts_as_passed(tmp_path):
    status, text = command(tmp_path, "--frameworks", "jax")
    assert status == 1
    assert "finds no GPU" in text


def test_a_part_that_overruns_is_stopped_and_does_not_pass():
    parts = report.run(["torch"], 0.2, on_cpu=True)
    assert not report.passed(parts)
    assert report.markdown(parts).count("time limit") == 2


def test_every_layer_that_whitens_or_colors_is_checked():
    assert {name.split(",")[0] for name in checks.LAYERS} == set(layers.__all__) - {"Uout"}


@pytest.mark.parametrize("factors", [(1.01, 1), (1, 1.01), (1, float("nan"))])
def test_a_wrong_value_or_gradient_fails(factors):
    class Wrong(keras.Layer):
        def call(self, x):
            value, slope = factors
            return keras.ops.stop_gradient((value - slope) * x) + slope * x

    errors = partial(checks.errors, lambda x, policy: (Wrong(), lambda x: x))
    assert checks.row("wrong", errors, "float32")[-1] == "FAILED"


def test_a_timing_that_raises_spares_the_others_and_fails_the_command():
    def step_of(whitens):
        raise RuntimeError("out of shared memory")

    failed = times.row("a case", step_of, 0, "triton")
    assert "out of shared memory" in failed[-1]
    checked = report.Part("torch", "checks", "a GPU", [["a layer", "passed"]], "")
    assert report.passed([checked, report.Part("torch", "times", "a GPU", [], report.TIME_LIMIT)])
    for rows, problem in (([failed], ""), ([], "it ended with 1")):
        assert not report.passed([checked, report.Part("torch", "times", "a GPU", rows, problem)])
