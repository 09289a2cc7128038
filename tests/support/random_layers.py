"""Random layers and batches, for the property tests that hold each layer to `bwref.reference`."""

import numpy as np
from hypothesis import strategies as st

from bwref import reference
from tests.support import family, oracle
from tests.support.oracle import ESTIMATES, assert_close

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)

# Not PCA, whose axes are ill-defined in a random batch with two close eigenvalues.
methods = st.sampled_from([x for x in oracle.ALL_METHODS if not x.startswith("pca")])

batch_settings = st.fixed_dictionaries(
    {
        "method": methods,
        "estimate": st.sampled_from(ESTIMATES),
        "group_size": st.sampled_from([None, 2, 5, 16]),
        "epsilon": st.sampled_from([1e-5, 0.1]),
        "iterations": st.integers(1, 6),
        "shrinkage": st.sampled_from([0, 0.3, "auto"]),
    }
)

family_settings = st.one_of(
    st.tuples(
        st.sampled_from(["instance", "switchable"]),
        st.fixed_dictionaries({"method": methods, "group_size": st.integers(1, 12)}),
    ),
    st.tuples(
        st.just("group"),
        st.fixed_dictionaries({"method": methods, "groups": st.sampled_from([1, 2, 3, 4, 6])}),
    ),
)


def assert_runs_algorithm_1(rng, features, settings, train, infer):
    """For a layer with a momentum of 0.5, and ``train(x, dy) -> (y, dx)`` and ``infer(x) -> y``."""
    shape = (4 * features + int(rng.integers(8, 40)), features)
    x, unseen, dy = (oracle.correlated(rng, shape).astype("float32") for _ in range(3))
    paper, batch = reference.BatchWhitening(**settings, weight=0.5), np.float64(x).T
    expected, population = paper(batch, reference.initial_population(batch), training=True)
    y, dx = train(x, dy)
    assert_close(y, expected.T, 1e-4)
    assert_close(dx, paper.backward(batch, np.float64(dy).T).T, 1e-4)
    assert_close(infer(unseen), paper(np.float64(unseen).T, population, training=False)[0].T, 1e-4)


def assert_whitens_each_example(rng, kind, settings, train):
    """For a layer of the family with 12 features, which come last, and ``train(x) -> y``."""
    x = oracle.correlated(rng, (int(rng.integers(1, 4)), int(rng.integers(50, 90)), 12))
    assert_close(train(x.astype("float32")), getattr(family, kind)(x, **settings), 1e-4)
