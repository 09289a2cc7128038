"""Two replicas with unequal batches, and what they must compute, for each framework's engine."""

import os
import pickle
import subprocess
import sys
from typing import NamedTuple

import keras
import numpy as np

from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.harness import randomize, run, statistics
from tests.support.oracle import DEFAULT, assert_close

SHAPE = (None, 3, 6)


class Scenario(NamedTuple):
    method: str = "zca"
    masked: bool = False
    synchronized: bool = True
    first: int = 5  # how many of the 24 examples the first replica has
    recovery: str = "scale_shift"
    estimate: str = "covariance"
    poisoned: bool = False

    def __str__(self):
        changed = (f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k])
        return ",".join(changed) or "zca"

    def layer(self):
        names = ("method", "synchronized", "recovery", "estimate")
        layer = BatchWhitening(group_size=4, **{name: getattr(self, name) for name in names})
        randomize(layer, SHAPE, np.random.default_rng(1))
        return layer

    def batch(self, replica=None):
        """(x, dy, mask) of one replica, or of both."""
        rng = np.random.default_rng(0)
        x, dy = oracle.correlated(rng, (24, 3, 6)), rng.normal(size=(24, 3, 6))
        x += 100  # which uncentred sums would not survive
        x[: self.first] += 2  # which a mean of the replicas' own covariances would miss
        mask = rng.random((24, 3)) < 0.8
        if self.masked:
            x[~mask] = np.nan
        if self.poisoned:
            x[0, 0, 0] = np.inf
        rows = {None: slice(None), 0: slice(self.first), 1: slice(self.first, None)}[replica]
        x, dy = x[rows].astype("float32"), dy[rows].astype("float32")
        return x, dy, mask[rows] if self.masked else None

    def on_one_device(self, replica=None):
        layer, (x, dy, mask) = self.layer(), self.batch(replica)
        return (*run(layer, x, dy, "eager", mask=mask), statistics(layer))


# Replicas exchange sums before and after the method's work. Only "bn" changes their shapes.
SCENARIOS = [
    Scenario("bn"),
    Scenario(DEFAULT, masked=True),
    Scenario(masked=True, recovery="coloring", estimate="whitening"),
    Scenario(first=0),
    Scenario(poisoned=True),
    Scenario(synchronized=False, masked=True, estimate="whitening"),
    Scenario(synchronized=False, poisoned=True),
]


def assert_replicas(scenario, results):
    """Check each replica's (y, dx, d_weights, statistics)."""
    ys, dxs, d_weights, (moving, other_moving) = zip(*results, strict=True)
    np.testing.assert_equal(moving, other_moving)
    if scenario.poisoned:
        assert not np.isfinite(ys[0]).all()
        np.testing.assert_equal(moving, statistics(scenario.layer()))
    elif scenario.synchronized:
        y, dx, expected_d_weights, expected_moving = scenario.on_one_device()
        ours = [np.concatenate(ys), np.concatenate(dxs), *map(np.add, *d_weights), *moving]
        for pair in zip(ours, [y, dx, *expected_d_weights, *expected_moving], strict=True):
            assert_close(*pair, 1e-4)
    else:
        alone = [scenario.on_one_device(replica) for replica in (0, 1)]
        counts = []
        for replica, (y, dx, *_) in enumerate(alone):
            assert_close(ys[replica], y, 1e-4)
            assert_close(dxs[replica], dx, 1e-4)
            counts.append(np.isfinite(scenario.batch(replica)[0]).sum())
        for ours, *theirs in zip(moving, alone[0][-1], alone[1][-1], strict=True):
            assert_close(ours, np.average(theirs, axis=0, weights=counts), 1e-4)


def run_workers(module, folder, environments):
    """Run ``python -m module RANK FOLDER`` twice at once; return both results under each key."""
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", module, str(rank), str(folder)], env={**os.environ, **extra}
        )
        for rank, extra in enumerate(environments)
    ]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    results = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]
    return {key: [each[key] for each in results] for key in results[0]}


def save_results(folder, rank, results):
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))


def network(**arguments):
    keras.utils.set_random_seed(0)
    whitening = BatchWhitening(method="zca", group_size=4, **arguments)
    layers = [keras.layers.Dense(6, use_bias=False), whitening, keras.layers.Activation("tanh")]
    model = keras.Sequential([keras.Input((7,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def fit(model):
    x = oracle.correlated(np.random.default_rng(0), (96, 7)).astype("float32")
    model.fit(x, x[:, :1], batch_size=32, epochs=2, shuffle=False, verbose=0)
    return [*model.get_weights(), model.predict(x, verbose=0)]
