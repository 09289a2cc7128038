"""`whitening_mse` in a TensorFlow graph."""

import numpy as np
import pytest
import tensorflow as tf

from bwref.losses import whitening_mse
from tests.support import family
from tests.support.harness import BACKEND
from tests.support.oracle import assert_close


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Keras plays no part, so once is enough")
def test_a_batch_size_that_is_known_too_late_to_refuse_gives_nan(rng):
    @tf.function(input_signature=[tf.TensorSpec((2, None, 4))])
    def with_gradient(views):
        loss = whitening_mse(views)
        return loss, tf.convert_to_tensor(tf.gradients(loss, views)[0])

    views = np.float32(rng.normal(size=(2, 20, 4)))
    assert_close(with_gradient(views)[0], family.whitening_mse(views, [slice(None)]), 1e-5)
    loss, gradient = with_gradient(views[:, :4])
    assert np.isnan(loss)
    assert not np.any(gradient)
