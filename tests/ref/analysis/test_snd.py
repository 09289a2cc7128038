"""SND against a literal Eq. 3 and an independent table."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bwref
from tests.support import oracle
from tests.support.oracle import METHODS, PAPER_METHODS, assert_close

# An independent estimate on standard normal data: (dimension, batch size, group size) -> SND.
TABLE = {
    (16, 1024, None): {"bn": 0.15, "itn": 0.24, "zca": 0.27, "cholesky": 0.35, "pca": 3.9},
    (128, 1024, None): {"bn": 0.41, "itn": 0.31, "zca": 1.95, "cholesky": 2.72, "pca": 11.2},
    (128, 4096, None): {"bn": 0.19, "itn": 0.15, "zca": 0.92, "cholesky": 1.27, "pca": 11.4},
    (512, 1024, 16): {"bn": 0.81, "itn": 1.34, "zca": 1.50, "cholesky": 1.96, "pca": 21.6},
    (512, 1024, 256): {"bn": 0.81, "itn": 0.39, "zca": 5.39, "cholesky": 7.52, "pca": 21.8},
}


@pytest.mark.parametrize(("dimension", "batch_size", "group_size"), TABLE)
@pytest.mark.slow
def test_independent_table(rng, dimension, batch_size, group_size):
    data = rng.standard_normal((60_000, dimension), np.float32)
    sizes = {"batch_size": batch_size, "group_size": group_size, "num_batches": 30}
    measured = {method: bwref.snd(data, method, **sizes, rng=0) for method in PAPER_METHODS}
    assert measured == pytest.approx(TABLE[dimension, batch_size, group_size], rel=0.1)


def literal_snd(rng, data, probe, method, batch_size, count):
    others, outputs = np.delete(data, probe, axis=0), []
    for _ in range(count):
        batch = np.vstack([data[probe], rng.choice(others, batch_size - 1, replace=False)])
        outputs.append(oracle.whiten(batch, method)[0])
    return np.mean([np.linalg.norm(y - np.mean(outputs, axis=0)) for y in outputs])


@pytest.mark.parametrize("batch_size", [6, 100])  # at 100, probes share their batches
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_literal_loop(rng, method, batch_size):
    data = oracle.correlated(rng, (500, 3))
    details = bwref.snd_details(data, method, batch_size=batch_size, num_samples=3, rng=1)
    literal = [
        literal_snd(rng, data, probe, method, batch_size, 400) for (probe,) in details.probes
    ]
    assert details.snd == pytest.approx(np.mean(literal), rel=0.1)


@pytest.mark.parametrize(
    ("shape", "axis"), [((40, 5), -1), ((40, 3, 2, 5), -1), ((40, 5, 3, 2), 1)]
)
def test_each_output_is_of_the_probe_inside_a_batch_of_whole_examples(rng, shape, axis):
    data, seen = oracle.correlated(rng, shape, axis), []
    arguments = {"batch_size": 8, "num_batches": 5, "num_samples": 3, "axis": axis, "rng": 0}

    def normalize(batch):
        seen.append(batch)
        return oracle.whiten(batch, "zca", axis=axis, group_size=2)

    details = bwref.snd_details(data, normalize, **arguments)
    assert len(seen) == 15
    for batch, output, (example, *position) in zip(
        seen, details.outputs.reshape(15, 5), np.tile(details.probes, (5, 1)), strict=True
    ):
        members = [next(i for i, x in enumerate(data) if (x == row).all()) for row in batch]
        assert len(set(members)) == 8
        expected = oracle.whiten(batch, "zca", axis=axis, group_size=2)
        assert_close(
            output, np.moveaxis(expected, axis, -1)[members.index(example)][tuple(position)], 1e-12
        )

    distances = np.linalg.norm(details.outputs - details.outputs.mean(0), axis=-1)
    assert_close(details.per_sample, distances.mean(0), 1e-12)
    assert details.snd == pytest.approx(distances.mean())
    by_name = bwref.snd_details(data, "zca", group_size=2, **arguments)
    assert_close(by_name.outputs, details.outputs, 1e-9)


def test_standard_error_is_the_spread_between_seeds(rng):
    data = rng.normal(size=(5000, 4))
    sizes = {"batch_size": 512, "num_batches": 20, "num_samples": 10}
    runs = [bwref.snd_details(data, "bn", **sizes, rng=seed) for seed in range(40)]
    spread = np.std([run.snd for run in runs])
    assert np.mean([run.standard_error for run in runs]) == pytest.approx(spread, rel=0.35)
    assert np.mean([run.scale for run in runs]) == pytest.approx(1.88, rel=0.05)  # the mean of χ₄


@pytest.mark.slow
def test_every_library_gives_the_same_result(rng, xp):
    data = oracle.correlated(rng, (50, 2, 4)).astype(np.float32)
    arguments = {"batch_size": 10, "num_batches": 4, "num_samples": 2, "rng": 3}
    expected = bwref.snd(data, lambda x: oracle.whiten(x, "zca"), **arguments)
    for library in (xp, jnp, torch):
        details = bwref.snd_details(library.asarray(data), "zca", **arguments)
        assert type(details.outputs) is type(library.asarray(data))
        assert details.snd == pytest.approx(expected, rel=1e-4)


def test_the_data_is_not_copied(rng):
    data = rng.integers(256, size=(600_000, 200), dtype=np.uint8)
    tracemalloc.start()
    bwref.snd(data, "zca", batch_size=256, group_size=8, num_batches=2, num_samples=2, rng=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 31}, "`batch_size` must be at most the 30 examples.*batch_size=31"),
        ({"batch_size": 1}, "`batch_size` must be an integer, 2 or more"),
        ({"num_samples": 31}, "`num_samples` must be at most the 30 examples"),
        ({"num_batches": 1}, "`num_batches` must be an integer, 2 or more"),
        ({"axis": 0}, "`axis` must be another axis than the first"),
        ({"method": "svd"}, "`method` must be one of"),
        ({"method": lambda x: x, "group_size": 2}, "`group_size` must be None"),
        ({"method": lambda x: x[:, :1]}, r"`method\(batch\)` must have shape \(8, 3\)"),
        ({"method": lambda x: x * np.nan}, r"`method\(batch\)` must be finite"),
        ({"data": np.where(np.arange(90).reshape(30, 3) == 50, np.nan, 1)}, r"NaN.*data\[16\]"),
        ({"data": np.ones(30)}, "a sample axis and a feature axis"),
    ],
)
def test_bad_input_is_named(rng, arguments, message):
    with pytest.raises(ValueError, match=message):
        bwref.snd(
            **{"data": rng.normal(size=(30, 3)), "method": "zca", "batch_size": 8, **arguments}
        )
