"""How a coloring within groups starts, and that it holds the hard inputs."""

import keras
import numpy as np
import pytest
from scipy.linalg import block_diag

from bwkeras.layers import BatchWhitening
from tests.support.hard_inputs import EPSILON, HARMLESS, duplicated_columns, large_mean
from tests.support.harness import MODES, run
from tests.support.oracle import DEFAULT, assert_close


def initial(initializer):
    layer = BatchWhitening(group_size=4, recovery="group_coloring", gamma_initializer=initializer)
    layer.build((None, 10))
    return block_diag(*layer.gamma.numpy())[:10, :10]


def test_an_initializer_gives_the_diagonal_or_each_groups_matrix():
    assert_close(initial(keras.initializers.Constant(3)), 3 * np.eye(10), 0)
    assert_close(initial("identity"), np.eye(10), 0)
    rotation = initial(keras.initializers.Orthogonal(seed=0))
    assert_close(rotation @ rotation.T, np.eye(10), 1e-5)
    assert np.count_nonzero(rotation) == 16 + 16 + 4


@pytest.mark.parametrize("check", [duplicated_columns, large_mean, HARMLESS[0]])
def test_hard_input(check):
    def whiten(x, dy=None):
        layer = BatchWhitening(epsilon=EPSILON, recovery="group_coloring")
        return run(layer, x, dy, MODES[0])[:2]

    check(whiten, DEFAULT, wide=False)
