"""The switch, and the report of what runs."""

import array_api_strict
import cpuinfo
import numpy as np
import pytest
import torch

import bwref
from bwref._passes.cpu import library

X = np.ones((8, 200), "float32")


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv("BWREF_KERNELS", raising=False)


def test_the_widest_vectors_are_the_default():
    flags = set(cpuinfo.get_cpu_info()["flags"])
    best = "avx512" if "avx512vl" in flags else "avx2" if {"avx2", "fma"} <= flags else "plain"
    assert bwref.kernels().name == bwref.kernels(torch.ones(8, 4)).name == f"cpu-{best}"


@pytest.mark.parametrize(
    ("x", "size", "name", "words"),
    [
        (X.astype(float), 64, "portable-cpu", "float32"),
        (array_api_strict.asarray(X), 64, "portable-cpu", "NumPy, TensorFlow, PyTorch and JAX"),
        (X, None, "portable-cpu", "200 wide"),
        (torch.ones(8, 4, device="meta"), 64, "portable-accelerator", "not on the CPU"),
    ],
)
def test_what_is_not_covered_says_why(x, size, name, words):
    found = bwref.kernels(x, group_size=size)
    assert found.name == name
    assert words in found.reason


@pytest.mark.parametrize("choice", ["portable-cpu", "portable-accelerator", "cpu-plain"])
def test_the_switch(choice, monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", choice)
    assert bwref.kernels(X, group_size=None) == (choice, f"BWREF_KERNELS is {choice}")


def test_a_choice_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.setattr(library, "instruction_sets", lambda: ("plain",))
    monkeypatch.setenv("BWREF_KERNELS", "cpu-avx512")
    with pytest.raises(RuntimeError, match=r"is cpu-avx512, but this machine has .* plain"):
        bwref.moments(X)
