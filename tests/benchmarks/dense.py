"""`python -m tests.benchmarks.dense DATA` compares the norms in an MLP, at several batch sizes.

Each comparison is saved when it ends, and is not run again while its file exists.
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np
from keras import layers

import bwkeras
from bwkeras._experiments import datasets
from tests.benchmarks.timing import table

IMAGES, HELD_OUT, EPOCHS = 10_240, 5000, 2
RATES = {256: 0.2, 32: 0.05, 16: 0.03, 8: 0.02}  # SGD's, by the batch size


def parts(source):
    """Training, validation and test images of half the size, as vectors."""

    def vectors(part):
        count, height, width, _ = part.x.shape
        blocks = part.x.reshape(count, height // 2, 2, width // 2, 2, -1)
        return blocks.mean((2, 4), np.float32).reshape(count, -1) / 127.5 - 1, part.y

    data = datasets.load(source)
    x, y = vectors(data.train)
    order = np.random.default_rng(0).permutation(len(x))
    return *((x[rows], y[rows]) for rows in (order[:IMAGES], order[-HELD_OUT:])), vectors(data.test)


def network(inputs, batch_size):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((inputs,))])
    for _ in range(3):
        model.add(layers.Dense(128, use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    model.add(layers.Dense(10))
    rate = keras.optimizers.schedules.CosineDecay(RATES[batch_size], EPOCHS * IMAGES // batch_size)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(rate, 0.9), loss, metrics=["accuracy"])
    return model


def in_batches(x, y):
    """Large ones, which are quicker to score."""
    return list(zip(np.split(x, len(x) // 1000), np.split(y, len(y) // 1000), strict=True))


def row(batch_size, folder, training, validation, test):
    if not (path := folder / f"batch-{batch_size}.json").exists():
        bwkeras.compare(
            network(training[0].shape[1], batch_size),
            training,
            in_batches(*validation),
            epochs=EPOCHS,
            batch_size=batch_size,
            rate_factors=(1 / 3, 1, 3),
            seeds=3,
            test_data=in_batches(*test),
        ).save(path)
    result = json.loads(path.read_bytes())
    theirs, ours = result["best"].values()
    scores = (100 * each["test_score"] for each in (theirs, ours))
    cost = ours["seconds_per_step"] / theirs["seconds_per_step"]
    return [batch_size, *scores, cost, result["winner"] or "too close to call"]


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.dense", description=__doc__)
    parser.add_argument("data", metavar="DATA", help="cifar10, or a path as for `bwkeras train`")
    parser.add_argument("--out", type=Path, default=Path("runs/dense"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    data = parts(arguments.data)
    rows = [row(batch_size, arguments.out, *data) for batch_size in RATES]
    table("Test accuracy, %", ["batch", "batch norm", "whitening", "step ÷ BN's", "winner"], rows)


if __name__ == "__main__":
    main()
