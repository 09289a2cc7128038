"""`python -m tests.benchmarks.dropout DATA`: dropout before a norm, diagnosed and recalibrated."""

import argparse
import warnings
from dataclasses import replace
from functools import partial

import keras
import numpy as np

from bwkeras import diagnose, recalibrate
from bwkeras._experiments import datasets
from bwkeras._experiments.datasets import feeds
from bwkeras._experiments.training import sgd
from bwkeras._experiments.training.norms import NormSpec
from bwkeras.layers import Uout
from bwkeras.models import mlp
from tests.benchmarks.timing import table

RUN = sgd.Regimen(epochs=3, batch_size=1024, learning_rate=1.0, seed=0)
NOISES = {
    "nothing": keras.layers.Identity,
    "Dropout(0.5)": partial(keras.layers.Dropout, 0.5),
    "Uout(0.1)": Uout,
}


def noisy_norm(noise, name):
    return keras.Sequential([noise(), NormSpec.parse(name).layer()])


def trained(data, norm, settings):
    scaling = feeds.input_scaling(data.train.x)
    model = mlp(
        data.input_shape, len(data.classes), norm, preprocessing=scaling, seed=settings.seed
    )
    keras.utils.set_random_seed(settings.seed)
    return model, sgd.train(model, feeds.InMemory(data), settings, label="").epochs[-1]


def dropout(data):
    for name, noise in NOISES.items():
        model, last = trained(data, partial(noisy_norm, noise, "bn"), RUN)
        layers = diagnose(model, data.train.x, batch_size=1024, num_batches=4).layers
        shifts = ", ".join(f"{layer.variance_shift:.2f}" for layer in layers)
        flags = ", ".join(layer.shift_cause or "none" for layer in layers)
        yield [name, shifts, flags, f"{last['test_accuracy']:.1%}"]


def recalibration(data):
    """Test accuracy before and after, and the first norm's distance from NumPy's statistics."""
    for name in ("bn", "itn-64", "zca-16"):
        scores, errors = [], []
        for seed in range(3):
            norm = partial(noisy_norm, NOISES["Dropout(0.5)"], name)
            model, last = trained(data, norm, replace(RUN, seed=seed))
            recalibrate(model, data.train.x, batch_size=2000, verbose=False)
            guesses = model.predict(data.test.x, batch_size=2000, verbose=0).argmax(1)
            scores.append((last["test_accuracy"], np.mean(guesses == data.test.y)))
            errors.append(first_layer_error(model, data.train.x))
        spans = [f"{min(each):.1%} to {max(each):.1%}" for each in zip(*scores, strict=True)]
        yield [name, *spans, f"{max(errors):.0e}"]


def first_layer_error(model, images):
    norm, (kernel, bias) = model.layers[3].layers[1], model.layers[2].get_weights()
    x = (images.reshape(len(images), -1) / 127.5 - 1) @ kernel + bias
    mean, spread = norm.get_weights()
    if spread.ndim == 1:
        expected = x.var(0)
    else:
        covariances = [np.cov(part.T, ddof=0) for part in np.split(x, len(spread), axis=1)]
        expected = np.array(covariances) + norm.epsilon * np.eye(spread.shape[-1])
    return max(abs(a - b).max() / abs(b).max() for a, b in [(mean, x.mean(0)), (spread, expected)])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "A batch of .* cannot whiten")
    parser = argparse.ArgumentParser("python -m tests.benchmarks.dropout", description=__doc__)
    parser.add_argument("data", metavar="DATA", help="as for `bwkeras train --data`")
    data = datasets.load(parser.parse_args().data)
    table(
        "Dropout", ["before each norm", "variance shifts", "flags", "test accuracy"], dropout(data)
    )
    header = ["norm", "test accuracy", "after recalibrate", "first layer against NumPy"]
    table("Dropout(0.5) before each norm, three seeds", header, recalibration(data))
