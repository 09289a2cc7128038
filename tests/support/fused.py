"""What every fused implementation must hold. It imports no framework, so sanitizers can run it."""

import warnings

import numpy as np
from hypothesis import strategies as st

import bwref
from bwref._passes import select
from bwref._passes.fused import FusedPasses
from bwref.internal import namespace_of
from tests.support import oracle, passes_contract
from tests.support.hard_inputs import EPSILON
from tests.support.oracle import assert_close
from tests.support.passes_contract import Case

# Several chunks of samples, several panels of features, and planes that tiles cut through.
LARGE = [
    Case((2200, 64), group_size=64),
    Case((1100, 300), group_size=16, mask_rank=1),
    Case((3, 48, 401), 1, 24),
    Case((70, 20, 9), 1, 5, one_block=True),
]


def check_contract(convert, case):
    def fused(*arguments):
        passes = select(*arguments)
        assert isinstance(passes, FusedPasses)
        return passes

    passes_contract.check(fused, namespace_of, convert, case)


@st.composite
def cases(draw, most_rows=700, least_size=1):
    features = draw(st.integers(max(2, least_size), 140))
    size = draw(st.integers(least_size, min(features, 64)))
    rows, plane = draw(st.integers(2, most_rows)), draw(st.sampled_from([1, 1, 2, 7, 8, 33, 200]))
    shape = (max(2, rows // plane), features, plane)
    one_block = features <= 64 and draw(st.booleans())
    return Case(shape, 1, size, one_block, draw(st.sampled_from([0, 0, 1, 2])))


@st.composite
def placements(draw):
    """A function that copies an array to an odd place: off alignment, strided or transposed."""
    shift, step, transposed = draw(st.integers(0, 15)), draw(st.integers(1, 2)), draw(st.booleans())

    def place(x):
        source = x.T if transposed else x
        memory = np.empty(shift + step * x.size, x.dtype)[shift::step].reshape(source.shape)
        memory[...] = source
        return memory.T if transposed else memory

    return place


def whitener(convert, method, iterations=5):
    """For `hard_inputs`."""

    def whiten(x, dy=None):
        dy = np.random.default_rng(2).normal(size=x.shape) if dy is None else dy
        x, dy = (convert(each.astype("float32")) for each in (x, dy))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            y, pullback = bwref.whiten_vjp(x, method, epsilon=EPSILON, iterations=iterations)
            return np.asarray(y), np.asarray(pullback(dy))

    return whiten


def check_small_matrices(convert, method, features, size, iterations):
    """ItN, whose small matrices run as recorded programs, and the running average."""
    rng, settings = np.random.default_rng(0), {"group_size": size, "iterations": iterations}
    settings["shrinkage"] = shrinkage = oracle.default_shrinkage(method)
    x = oracle.correlated(rng, (150, features)).astype("float32")
    dy = rng.normal(size=x.shape).astype("float32")
    y, pullback = bwref.whiten_vjp(convert(x), method, **settings)
    assert_close(y, oracle.whiten(x, method, **settings), 1e-4)
    oracle.assert_gradient(
        pullback(convert(dy)), oracle.loss_near(x, dy, method, **settings), x, 1e-4
    )

    estimator = bwref.RunningEstimator(method, estimate="whitening", momentum=0.25, **settings)
    mean, matrix = map(np.asarray, estimator.update(estimator.init(convert(x)), convert(x)))
    assert_close(mean, 0.75 * x.mean(0, dtype=float), 1e-5)
    blocks = oracle.covariances(x, size, shrinkage=shrinkage)
    for stored, block in zip(matrix, blocks, strict=True):
        expected, width = np.eye(len(stored)), len(block)
        expected[:width, :width] *= 0.25
        expected[:width, :width] += 0.75 * oracle.whitening_matrix(block, method, iterations)
        assert_close(stored, expected, 1e-4)

    batches = oracle.drifting(rng, [40, 40, 40, 9], features)
    estimator = bwref.RunningEstimator(
        method, momentum="auto", group_size=size, shrinkage=shrinkage
    )
    state = estimator.init(convert(x))
    for batch in batches:
        state = estimator.update(state, convert(batch.astype("float32")))
    expected = oracle.steered_average(batches, method, size, shrinkage=shrinkage)[-1]
    oracle.assert_state(state.mean, state.matrix, expected, 1e-4)
