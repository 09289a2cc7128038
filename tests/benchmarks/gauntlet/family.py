"""`python -m tests.benchmarks.gauntlet.family DATA` compares four norms at two batch sizes.

`compare` swaps only whitening for batch norm, so this has a loop of its own. It needs JAX.
"""

import argparse
import time
from functools import partial

import jax
import keras
import numpy as np
from keras import layers

from bwkeras.layers import GroupWhitening, SwitchableWhitening
from tests.benchmarks.gauntlet import tasks
from tests.benchmarks.timing import table

NORMS = {
    "batch normalization": partial(layers.BatchNormalization, momentum=0.9),
    "group normalization": partial(layers.GroupNormalization, 8, epsilon=1e-5),
    "group whitening": partial(GroupWhitening, 8),
    "switchable whitening": partial(SwitchableWhitening, method="itn"),
}
RATES = {4: (0.003, 0.01, 0.03, 0.1), 64: (0.03, 0.1, 0.3, 1.0)}
EXAMPLES, EPOCHS, SEEDS = 6144, 2, 3


def network(norm, seed):
    keras.utils.set_random_seed(seed)
    return tasks.classifier(partial(tasks.plain, norm=norm))()


def values(model):
    return [
        [x.value for x in each]
        for each in (model.trainable_variables, model.non_trainable_variables)
    ]


def trainer(model):
    """SGD with momentum, a warm-up over a twentieth of the steps, and then a cosine decay."""

    def loss(weights, state, x, y):
        logits, state = model.stateless_call(weights, state, x, training=True)
        return keras.losses.sparse_categorical_crossentropy(y, logits, True).mean(), state

    @jax.jit
    def step(weights, state, speeds, x, y, rate):
        gradients, state = jax.grad(loss, has_aux=True)(weights, state, x, y)
        speeds = [0.9 * v - rate * g for v, g in zip(speeds, gradients, strict=True)]
        return [w + v for w, v in zip(weights, speeds, strict=True)], state, speeds

    def train(weights, state, x, y, batches, rate):
        speeds, progress = [0 * w for w in weights], np.linspace(0, 1, len(batches))
        shares = np.minimum(20 * progress, np.cos(np.pi / 2 * (progress - 0.05) / 0.95) ** 2)
        for rows, share in zip(batches, shares, strict=True):
            weights, state, speeds = step(weights, state, speeds, x[rows], y[rows], rate * share)
        return jax.block_until_ready((weights, state))

    return train


def row(name, size, training, *held_out):
    model = network(NORMS[name], 0)
    train, predict = (
        trainer(model),
        jax.jit(lambda *given: model.stateless_call(*given)[0].argmax(1)),
    )
    starts = [values(network(NORMS[name], seed)) for seed in range(SEEDS)]

    def run(rate, seed):
        rng = np.random.default_rng(seed)
        batches = np.concatenate([rng.permutation(EXAMPLES) for _ in range(EPOCHS)])
        start = time.perf_counter()
        trained = train(*starts[seed], *training, batches.reshape(-1, size), rate)
        return time.perf_counter() - start, trained

    def score(trained, x, y):
        return 100 * np.mean(
            np.concatenate([predict(*trained, p) for p in np.split(x, len(x) // 250)]) == y
        )

    runs = {rate: [run(rate, seed) for seed in range(SEEDS)] for rate in RATES[size]}
    scores = {rate: [score(x, *held_out[0]) for _, x in each] for rate, each in runs.items()}
    best = max(scores, key=lambda rate: np.mean(scores[rate]))
    tests = [score(x, *held_out[1]) for _, x in runs[best]]
    spreads = [f"{np.mean(x):.1f} ± {np.std(x, ddof=1):.1f}" for x in (scores[best], tests)]
    seconds = np.median([seconds for each in runs.values() for seconds, _ in each])
    return [size, name, f"{best}{'*' * (best in RATES[size][::3])}", *spreads, f"{seconds:.1f}"]


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.benchmarks.gauntlet.family", description=__doc__
    )
    parser.add_argument("data", metavar="DATA", help="fashion-mnist, or a folder of its IDX files")
    parser.add_argument("--batch-size", nargs="+", type=int, choices=RATES, default=list(RATES))
    arguments = parser.parse_args()
    data = tasks.fashion(arguments.data, EXAMPLES)
    rows = (row(name, size, *data) for size in arguments.batch_size for name in NORMS)
    header = ["batch", "norm", "rate", "validation, %", "test, %", "seconds"]
    table("The family; * marks a rate at the edge of its grid", header, rows)


if __name__ == "__main__":
    main()
