"""The default layer alone beside batch norm, on images and on dense inputs: the manual's table."""

from functools import partial

from tests.benchmarks import modules
from tests.benchmarks.contenders import Case
from tests.benchmarks.timing import medians, table

SHAPES = [(64, 32, 32, 64), (64, 14, 14, 256), (64, 256), (256, 2048)]


def _report(title, step_of, seconds):
    def row(shape):
        steps = {size: step_of(Case(shape, size), "itn-cor") for size in (16, 64)}
        times = medians({"BN": step_of(Case(shape, None), "BN"), **steps}, seconds)
        return [
            "×".join(map(str, shape)),
            1e3 * times["BN"],
            *(times[x] / times["BN"] for x in steps),
        ]

    header = ["shape", "BN, ms", "groups of 16 ÷ BN", "groups of 64 ÷ BN"]
    table(f"The default layer, {title}", header, map(row, SHAPES))


def layer(mode, seconds):
    _report("Keras", lambda case, name: case.training([name], mode)[name], seconds)


def module(mode, seconds):
    _report("as a module", partial(modules.training, mode), seconds)


SUITES = {"layer": layer, "module": module}
