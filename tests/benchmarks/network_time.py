"""Whole networks, with and without whitening."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from timeit import timeit

import keras
import numpy as np

from bwkeras import freeze
from bwkeras.layers import BatchWhitening
from tests.benchmarks.contenders import engine
from tests.benchmarks.timing import medians, table


def resnet50(placement, side=224):
    """B whitens the stem and the pooled features; C also each bottleneck's second convolution."""
    replaced = {None: (), "B": ("conv1_bn",), "C": ("conv1_bn", "_2_bn"), "all": ("_bn",)}[
        placement
    ]

    def clone(layer):
        if layer.name.endswith(replaced):
            return BatchWhitening(name=layer.name)
        return type(layer).from_config(layer.get_config())

    stock = keras.applications.ResNet50(False, None, input_shape=(side, side, 3), pooling="avg")
    body = keras.models.clone_model(stock, clone_function=clone)
    pooled = BatchWhitening()(body.output) if placement in ("B", "C") else body.output
    model = keras.Model(body.input, keras.layers.Dense(1000)(pooled))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return model, loss


def resnet(mode, seconds):
    batch = 128 if engine.GPU else 8
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((batch, 224, 224, 3), np.float32), rng.integers(1000, size=batch)

    def step(placement):
        model, loss = resnet50(placement)
        model.compile(keras.optimizers.SGD(1e-3, 0.9), loss, jit_compile=mode in ("xla", "jax"))
        return lambda: model.train_on_batch(x, y)

    steps = {"BN": step(None), "B": step("B"), "C": step("C")}
    steps["BN again"] = steps["BN"]  # shows what the noise alone amounts to
    times = medians(steps, seconds, rounds=11, settle=False)
    rows = [[name, 1e3 * time, f"{time / times['BN'] - 1:+.1%}"] for name, time in times.items()]
    table(f"A ResNet-50 training step, batch {batch}", ["placement", "ms", "over BN"], rows)


def _step_of_resnet50(mode, placement, side):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((16, side, side, 3), np.float32), rng.integers(1000, size=16)
    model, loss = resnet50(placement, side)
    model.compile(keras.optimizers.SGD(1e-3, 0.9), loss, jit_compile=mode in ("xla", "jax"))
    return partial(model.train_on_batch, x, y)


def all_norms(mode, seconds):
    steps = {placement: _step_of_resnet50(mode, placement, 64) for placement in (None, "all")}
    times = medians(steps, seconds, rounds=11, settle=False)
    row = ["16 × 64 × 64", 1e3 * times[None], times["all"] / times[None]]
    table("ResNet-50 with every norm whitened", ["images", "BN, ms", "whitening ÷ BN"], [row])


def _first_step_and_peak(*arguments):
    first = timeit(step := _step_of_resnet50(*arguments), number=1)
    timeit(step, number=2)
    return first, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def all_norms_memory(mode, seconds):
    def in_a_new_process(*arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_first_step_and_peak, mode, *arguments).result()

    def row(side):
        (time, peak), (own_time, own_peak) = (in_a_new_process(x, side) for x in (None, "all"))
        return [f"16 × {side} × {side}", time, own_time / time, peak, own_peak / peak]

    header = ["images", "BN's first step, s", "whitening ÷ BN", "BN's peak, MiB", "whitening ÷ BN"]
    table("A process that trains ResNet-50 with every norm whitened", header, map(row, (64, 224)))


def convolutional(norm):
    stack = [keras.Input((32, 32, 3))]
    for filters, strides in [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
        convolution = keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False)
        stack += [convolution, norm(), keras.layers.ReLU()]
    return keras.Sequential([*stack, keras.layers.GlobalAveragePooling2D()])


def frozen(mode, seconds):
    whitened = convolutional(BatchWhitening)
    models = {
        "BN": convolutional(keras.layers.BatchNormalization),
        "whitening": whitened,
        "frozen": freeze(whitened),
    }

    def row(batch):
        x = np.random.default_rng(0).standard_normal((batch, 32, 32, 3), np.float32)
        x = keras.ops.convert_to_tensor(x)
        times = medians({name: engine.inference(m, mode, x) for name, m in models.items()}, seconds)
        return [batch, 1e3 * times["BN"], *(times[name] / times["BN"] for name in list(times)[1:])]

    header = ["batch", "BN, ms", "whitening / BN", "frozen / BN"]
    table("Inference through six times (convolution, norm, ReLU)", header, map(row, (1, 64)))


SUITES = {
    "resnet": resnet,
    "all-norms": all_norms,
    "all-norms-memory": all_norms_memory,
    "frozen": frozen,
}
