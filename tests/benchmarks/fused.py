"""The fused passes beside the portable ones, and beside the batch norm that each user has.

On JAX both norms are Keras's, under ``jit``. On PyTorch they are ``nn.BatchNorm2d`` and our module.
"""

import math
import os
from functools import partial

import numpy as np

import bwref
from tests.benchmarks import modules
from tests.benchmarks.contenders import HELD_OUT, IMAGES, Case
from tests.benchmarks.layer_memory import follow_allocations, peak_bytes
from tests.benchmarks.layer_time import floor_of, square_product
from tests.benchmarks.timing import geometric_mean, medians, table

SMALL = [
    *(Case((rows, 1, 1, 8), 8) for rows in (8, 512)),
    *(Case((rows, 1, 1, 64), 64) for rows in (32, 256, 2048)),
    Case((16, 8, 8, 3), 3),
    Case((128, 1, 1, 256), 16),
    Case((1024, 1, 1, 256), 256),
    Case((256, 1, 1, 2048), 64),
    Case((16, 14, 14, 128), 128),
    Case((16, 14, 14, 100), 10),
    Case((16, 14, 14, 128), 4),
    Case((16, 14, 14, 128), 1),
    Case((64, 16, 16, 200), 64),
]


def _portably(step):
    def run():
        before, os.environ["BWREF_KERNELS"] = os.environ.get("BWREF_KERNELS", ""), "portable"
        try:
            return step()
        finally:
            os.environ["BWREF_KERNELS"] = before

    return run


def _steps(mode, case, channels_last=True):
    def step(name):
        if mode == "torch":
            return modules.training(mode, case, name, channels_last)
        batch, *positions, features = case.shape
        first = Case((batch, features, *positions), case.group_size, 1)
        return (case if channels_last else first).training([name], mode)[name]

    return {"BN": step("BN"), "itn-cor": step("itn-cor"), "portable": _portably(step("itn-cor"))}


def timed(title, cases, mode, seconds):
    def rows():
        found = []
        for case in cases:
            times = medians({**_steps(mode, case), "square": square_product(mode)}, seconds)
            others = (times["BN"], times["portable"], floor_of(case, times["square"]))
            found.append([times["itn-cor"] / other for other in others])
            yield [str(case), 1e3 * times["BN"], *found[-1]]
        yield ["geometric mean", "", *map(geometric_mean, zip(*found, strict=True))]

    header = ["shape, group size", "BN, ms", "default ÷ BN", "÷ portable", "÷ floor"]
    table(f"Fused, {title}; NumPy would get {bwref.kernels().name}", header, rows())


def small(mode, seconds):
    def in_numpy(case):
        x = np.random.default_rng(0).standard_normal(case.shape, np.float32)

        def step():
            return bwref.whiten_vjp(x, "itn-cor", group_size=case.group_size)[1](x)

        return {"itn-cor": step, "portable": _portably(step)}

    def row(case):
        kinds = [
            _steps(mode, case),
            _steps(mode, case, False),
            *[in_numpy(case)] * (mode == "torch"),
        ]
        times = [
            medians({x: steps[x] for x in ("itn-cor", "portable")}, seconds / 5) for steps in kinds
        ]
        return [str(case), *(each["itn-cor"] / each["portable"] for each in times)]

    header = [
        "shape, group size",
        "channels last",
        "channels first",
        *["NumPy"] * (mode == "torch"),
    ]
    table("What runs by default ÷ the portable passes", header, map(row, SMALL + IMAGES))


def memory(mode, seconds):
    follow_allocations()

    def row(case):
        peaks = {name: peak_bytes(step) for name, step in _steps(mode, case).items()}
        inputs = peaks["BN"] / (4 * math.prod(case.shape))
        return [str(case), inputs, peaks["itn-cor"] / peaks["BN"], peaks["portable"] / peaks["BN"]]

    header = ["shape, group size", "BN ÷ the input", "default ÷ BN", "portable ÷ BN"]
    table("Peak memory of a step", header, map(row, IMAGES))


SUITES = {
    "fused": partial(timed, "image shapes", IMAGES),
    "fused-held-out": partial(timed, "image shapes not tuned on", HELD_OUT),
    "fused-small": small,
    "fused-memory": memory,
}
