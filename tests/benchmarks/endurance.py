"""`python -m tests.benchmarks.endurance DATA`: the setting in which the paper's ZCA fails.

Full ZCA, 512 wide, follows each layer of an MLP, and batches of 64 leave every covariance singular.
"""

import argparse
import sys
import warnings

import keras
import numpy as np

from bwkeras._experiments import datasets
from bwkeras._experiments.datasets import feeds
from bwkeras.layers import BatchWhitening
from bwkeras.models import mlp

STEPS, BATCH_SIZE = 1000, 64

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "A batch of .* cannot whiten")
    parser = argparse.ArgumentParser("python -m tests.benchmarks.endurance", description=__doc__)
    parser.add_argument("data", metavar="DATA", help="as for `bwkeras train --data`")
    data = datasets.load(parser.parse_args().data)
    model = mlp(
        data.input_shape,
        len(data.classes),
        lambda: BatchWhitening(method="zca", group_size=None),
        width=512,
        preprocessing=feeds.input_scaling(data.train.x),
        seed=0,
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
    losses = []
    for rows in np.random.default_rng(0).integers(len(data.train), size=(STEPS, BATCH_SIZE)):
        losses.append(model.train_on_batch(data.train.x[rows], data.train.y[rows])[0])
        if not all(np.isfinite(value).all() for value in (losses[-1], *model.get_weights())):
            sys.exit(f"A value is not finite after step {len(losses)}")
    _, accuracy = model.evaluate(data.test.x, data.test.y, batch_size=5000, verbose=0)
    first, last = np.mean(losses[:100]), np.mean(losses[-100:])
    print(f"{keras.backend.backend()}: {STEPS} steps, all finite; test accuracy {accuracy:.1%}")
    print(f"Mean loss {first:.2f} over the first 100 steps and {last:.2f} over the last")
