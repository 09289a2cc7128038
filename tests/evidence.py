"""`python -m tests.evidence DATA`: the training runs behind the manual's page on diagnosis.

They take too long for the test suite. DATA is as for `bwkeras train --data`.
"""

import sys
import warnings
from functools import partial

import keras

from bwkeras import diagnose
from bwkeras.experiments import datasets, training
from bwkeras.experiments.norms import Norm
from bwkeras.layers import Uout
from bwkeras.models import mlp
from tests.benchmarks.timing import table

SIZES = (4, 16, 64, 256)
NORMS = ["bn", *(f"{method}-{size}" for method in ("itn", "zca") for size in SIZES)]
RUNS = [
    training.Settings(epochs=1, batch_size=32, learning_rate=0.1, seed=0),
    training.Settings(epochs=3, batch_size=1024, learning_rate=1.0, seed=0),
]


def trained(data, norm, settings):
    scaling = training.input_scaling(data.train.x)
    model = mlp(
        data.input_shape, len(data.classes), norm, preprocessing=scaling, seed=settings.seed
    )
    keras.utils.set_random_seed(settings.seed)
    return model, training.train(model, data, settings, label="").epochs[-1]


def group_sizes(data, settings):
    """Diagnose the network that was trained with BN, then train it with each candidate."""
    for name in NORMS:
        norm = Norm.parse(name)
        model, last = trained(data, norm.layer, settings)
        if name == "bn":
            layers = diagnose(model, data.train.x, batch_size=settings.batch_size).layers
        key = (norm.method, norm.group_size or 1)
        noise = [
            c.relative_snd for x in layers for c in x.candidates if (c.method, c.group_size) == key
        ]
        votes = sum((x.suggestion.method, x.suggestion.group_size) == key for x in layers)
        spread = f"{min(noise):.2f} to {max(noise):.2f}"
        yield [name, spread, votes, f"{last.train_error:.1%}", f"{last.test_accuracy:.1%}"]


def dropout(data):
    before = {"nothing": keras.layers.Identity, "Dropout(0.5)": partial(keras.layers.Dropout, 0.5)}
    for name, noise in {**before, "Uout(0.1)": Uout}.items():
        norm = lambda n=noise: keras.Sequential([n(), Norm.parse("bn").layer()])  # noqa: E731
        model, last = trained(data, norm, RUNS[1])
        layers = diagnose(model, data.train.x, batch_size=1024, num_batches=4).layers
        shifts = ", ".join(f"{layer.variance_shift:.2f}" for layer in layers)
        flags = ", ".join(layer.shift_cause or "none" for layer in layers)
        yield [name, shifts, flags, f"{last.test_accuracy:.1%}"]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "A batch of .* cannot whiten")
    data = datasets.load(sys.argv[1])
    table(
        "Dropout", ["before each norm", "variance shifts", "flags", "test accuracy"], dropout(data)
    )
    header = ["norm", "relative SND", "layers that suggest it", "training error", "test accuracy"]
    for settings in RUNS:
        table(settings, header, group_sizes(data, settings))
