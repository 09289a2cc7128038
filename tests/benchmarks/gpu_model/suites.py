"""The model's tables: the layer against BatchNormalization, and ResNet-50."""

import math
from functools import partial

import keras
import ml_dtypes  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy as np

from tests.benchmarks.contenders import Case
from tests.benchmarks.gpu_model import compiler, kernels, steps
from tests.benchmarks.network_time import resnet50
from tests.benchmarks.timing import geometric_mean, table

STAGES = [Case((256, 56 >> i, 56 >> i, 64 << i), 64) for i in range(4)]
OTHERS = [
    Case((256, 7, 7, 2048), 64),
    Case((256, 14, 14, 256), 16),
    Case((256, 28, 28, 200), 64),
    Case((256, 14, 14, 480), 64),
    Case((256, 128, 28, 28), 64, axis=1),
    Case((64, 512, 768), 64),
    Case((1024, 1024), 64),
]


def launched(layer, shape):
    return kernels.read(compiler.for_h100(steps.training(layer, shape)))


def seconds(found, **options):
    return sum(kernel.seconds(**options) for kernel in found)


def _row(case):
    ours, theirs = (launched(case.layer(name), case.shape) for name in ("itn-cor", "BN"))
    if any(kernel.loop for kernel in ours + theirs):
        raise RuntimeError(f"The step for {case} has a loop, which the model cannot price.")
    size = math.prod(case.shape) * np.dtype(keras.config.dtype_policy().compute_dtype).itemsize
    return [
        str(case),
        *(seconds(ours, arithmetic=a) / seconds(theirs, arithmetic=a) for a in (False, True)),
        *(sum(kernel.bytes for kernel in each) / size for each in (ours, theirs)),
        *map(len, (ours, theirs)),
    ]


def layer(title, cases, mode, _):
    def rows():
        done = []
        for case in cases:
            done.append(_row(case))
            yield done[-1]
        yield ["geometric mean", *map(geometric_mean, list(zip(*done, strict=True))[1:])]

    header = ["the default ÷ BN", "with arithmetic", "passes", "BN's", "kernels", "BN's"]
    table(f"Modelled for an H100, {title}", ["shape, group size", *header], rows())


def resnet(mode, _):
    def rows():
        for placement in (None, "B", "C"):
            found = launched(resnet50(placement)[0], (256, 224, 224, 3))
            times = np.array([seconds(found, arithmetic=a) for a in (False, True)])
            if placement is None:
                base = times
            over = [f"{share:+.1%}" for share in times / base - 1]
            yield [placement or "BN", len(found), 1e3 * times[0], over[0], 1e3 * times[1], over[1]]

    header = ["placement", "kernels", "ms", "over BN", "ms with arithmetic", "over BN"]
    table("Modelled for an H100, ResNet-50 forward and backward, batch 256", header, rows())


SUITES = {
    "gpu-model": partial(layer, "ResNet's stages", STAGES),
    "gpu-model-others": partial(layer, "other shapes", OTHERS),
    "gpu-model-resnet": resnet,
}
