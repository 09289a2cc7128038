"""How a coloring within groups starts. The PyTorch module's tests have all the hard inputs."""

import keras
import numpy as np
import pytest
from scipy.linalg import block_diag

from bwkeras.layers import BatchWhitening
from tests.support.hard_inputs import EPSILON, duplicated_columns
from tests.support.harness import MODES, stepper
from tests.support.oracle import DEFAULT, assert_close


def initial(initializer):
    layer = BatchWhitening(group_size=4, recovery="group_coloring", gamma_initializer=initializer)
    layer.build((None, 10))
    return block_diag(*layer.gamma.numpy())[:10, :10]


@pytest.mark.slow
def test_an_initializer_gives_the_diagonal_or_each_groups_matrix():
    assert_close(initial(keras.initializers.Constant(3)), 3 * np.eye(10), 0)
    rotation = initial(keras.initializers.Orthogonal(seed=0))
    assert_close(rotation @ rotation.T, np.eye(10), 1e-5)
    assert np.count_nonzero(rotation) == 16 + 16 + 4


@pytest.mark.slow
def test_a_singular_batch():
    step = stepper(BatchWhitening(epsilon=EPSILON, recovery="group_coloring"), MODES[0])
    duplicated_columns(lambda x: step(x)[:2], DEFAULT, wide=False)
