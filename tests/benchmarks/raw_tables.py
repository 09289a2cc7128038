"""`python -m tests.benchmarks.raw_tables ADULT`: a norm first, on columns in their own units."""

import argparse
from functools import partial

import keras
import numpy as np
import pandas as pd
from sklearn.datasets import load_wine
from sklearn.model_selection import StratifiedKFold

from bwkeras.layers import BatchWhitening
from tests.benchmarks.timing import table

NORMS = {
    "batch norm": partial(keras.layers.BatchNormalization, momentum=0.9),
    "the default": BatchWhitening,
    "itn": partial(BatchWhitening, method="itn"),
}
RATES = (1e-3, 3e-3, 1e-2, 3e-2)
FOLDS = 5


def adult(path):
    """The six numeric columns as they are, and the eight others as 0/1 columns."""
    frame = pd.read_csv(path, header=None, skipinitialspace=True)
    labels = frame.pop(14).str.startswith(">")
    return pd.get_dummies(frame).to_numpy("float32"), labels.to_numpy(int)


def accuracies(norm, x, y, batch_size, steps):
    """The cross-validated accuracy at each rate. Each fold has a seed of its own."""

    def network():
        dense = [keras.layers.Dense(64, "relu"), keras.layers.Dense(y.max() + 1, "softmax")]
        return keras.Sequential([keras.Input(x.shape[1:]), norm(), *dense])

    model, hits = network(), np.zeros(len(RATES))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(x, y)
    for seed, (training, held_out) in enumerate(folds):
        keras.utils.set_random_seed(seed)
        start = network().get_weights()
        rows = np.random.default_rng(seed).choice(training, steps * batch_size)
        for index, rate in enumerate(RATES):
            model.set_weights(start)
            model.optimizer.set_weights([np.zeros(v.shape) for v in model.optimizer.variables])
            model.optimizer.learning_rate = rate
            model.fit(x[rows], y[rows], batch_size=batch_size, shuffle=False, verbose=0)
            guesses = model.predict(x[held_out], batch_size=len(x), verbose=0).argmax(1)
            hits[index] += np.sum(guesses == y[held_out])
    return hits / len(x)


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.raw_tables", description=__doc__)
    parser.add_argument("adult", metavar="ADULT", help="the path of adult-train.csv")
    path, wine = parser.parse_args().adult, load_wine()
    tasks = {
        "wine": (wine.data.astype("float32"), wine.target, 64, 200),
        "Adult": (*adult(path), 256, 500),
    }
    rows = (
        [task, name, *(f"{score:.1%}" for score in accuracies(norm, *data))]
        for task, data in tasks.items()
        for name, norm in NORMS.items()
    )
    table("Cross-validated accuracy by Adam's rate", ["data", "norm", *map(str, RATES)], rows)


if __name__ == "__main__":
    main()
