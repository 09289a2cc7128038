"""The layer's time: in training, at inference, to compile, and as the batch grows."""

from functools import partial

import keras

from bwref._passes.portable import layouts
from bwref._passes.portable.precision import Precision
from bwref._passes.portable.products import Products
from bwref._passes.portable.samples import Samples
from bwref.internal import namespace_of
from tests.benchmarks.contenders import HELD_OUT, IMAGES, OTHERS, Case, engine
from tests.benchmarks.timing import duration, geometric_mean, medians, table

METHODS = ("itn-cor", "itn", "zca", "cholesky", "pca", "bn")
BASELINES = ("itn", "zca", "cholesky")
_SQUARE = 1024
"""The side of the product that measures the machine's matrix rate."""


def square_product(mode):
    square = Case((_SQUARE, _SQUARE), None).tensor(0)
    return engine.compiled(keras.ops.matmul, mode, square, square + 1)


def floor_of(case, square_time):
    return square_time * case.operations / (2 * _SQUARE**3)


def _training_row(case, mode, seconds):
    contenders = case.training(["BN", *METHODS, *(f"plain {m}" for m in BASELINES)], mode)
    times = medians({**contenders, "square": square_product(mode)}, seconds)
    floor = floor_of(case, times["square"])
    return [
        str(case),
        1e3 * times["BN"],
        *(times[method] / times["BN"] for method in METHODS),
        *(times[f"plain {method}"] / times[method] for method in BASELINES),
        times["itn"] / floor,
    ]


def _training_rows(cases, mode, seconds):
    rows = []
    for case in cases:
        rows.append(_training_row(case, mode, seconds))
        yield rows[-1]
    yield ["geometric mean", "", *map(geometric_mean, list(zip(*rows, strict=True))[2:])]


def training(title, cases, mode, seconds):
    header = [
        "shape, group size",
        "BN, ms",
        *(f"{method} ÷ BN" for method in METHODS),
        *(f"plain ÷ {method}" for method in BASELINES),
        "itn ÷ floor",
    ]
    table(f"Forward and backward, {title}", header, _training_rows(cases, mode, seconds))


def inference(mode, seconds):
    def row(case):
        x, names = case.tensor(0), ["BN", *METHODS, "plain itn"]
        times = medians({n: engine.inference(case.layer(n), mode, x) for n in names}, seconds)
        ratios = [times[method] / times["BN"] for method in METHODS]
        return [str(case), 1e3 * times["BN"], *ratios, times["plain itn"] / times["itn"]]

    header = ["shape, group size", "BN, ms", *(f"{m} ÷ BN" for m in METHODS), "plain ÷ itn"]
    table("Inference", header, map(row, IMAGES + OTHERS))


def compilation(mode, seconds):
    names = ["BN", *METHODS, "plain itn"]
    for step in Case((64, 8), 4).training(names, mode).values():
        step()  # The framework's own start-up is no part of any layer's cost.

    def row(case):
        return [
            str(case),
            *(duration(s) - duration(s) for s in case.training(names, mode).values()),
        ]

    # The largest graphs are at 256 features under XLA, and otherwise at 1,024.
    cases = [Case((256, features), 16) for features in (256, 1024, 2048, 16384)]
    table("Seconds to trace and compile", ["shape, group size", *names], map(row, cases))


def scaling(mode, seconds):
    names = ["BN", "itn", "zca"]

    def row(case):
        sizes = [case, case._replace(shape=(10 * case.shape[0], *case.shape[1:]))]
        steps = {(each, n): s for each in sizes for n, s in each.training(names, mode).items()}
        times = medians(steps, seconds, rounds=3)
        return [str(case), *(times[sizes[1], name] / times[case, name] for name in names)]

    cases = [*IMAGES[1:3], OTHERS[0]]
    table("Time for ten times the rows", ["shape, group size", *names], map(row, cases))


def profile(mode, seconds):
    """The five products alone, as the framework runs them on operands that are already cut."""

    def row(case):
        x, dy = (keras.ops.reshape(case.tensor(i), (-1, case.shape[-1])) for i in (0, 1))
        xp = namespace_of(x)
        samples, choose = (
            Samples(xp, x, -1),
            layouts.for_accelerator if xp.accelerated else layouts.for_cpu,
        )
        products = Products(
            samples, Precision(xp, x, narrow=False), choose(samples, case.group_size)
        )
        a, b = products.arrange(x), products.arrange(dy)
        matrix = Case((products.slabs.size,) * 2, None).tensor(0)
        steps = case.training(["BN", "itn"], mode)
        steps["aᵀb"] = engine.compiled(products.outer, mode, a, b)
        steps["x A"] = engine.compiled(lambda a: [xp.product(p, matrix) for p in a], mode, a)
        times = medians({**steps, "square": square_product(mode)}, seconds)
        parts = [2 * times["aᵀb"], 3 * times["x A"]]
        shares = [floor_of(case, times["square"]), *parts, times["itn"] - sum(parts), times["itn"]]
        return [str(case), *(share / times["BN"] for share in shares)]

    header = ["shape, group size", "the floor", "two aᵀb", "three x A", "the rest", "itn"]
    table("Parts of a training step ÷ BN", header, map(row, IMAGES))


SUITES = {
    "images": partial(training, "image shapes", IMAGES),
    "others": partial(training, "other shapes", OTHERS),
    "held-out": partial(training, "image shapes not tuned on", HELD_OUT),
    "inference": inference,
    "compile": compilation,
    "scaling": scaling,
    "profile": profile,
}
