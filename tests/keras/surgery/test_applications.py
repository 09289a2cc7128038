"""One of Keras's own networks, from batch normalization to whitening and back to stock layers."""

import keras
import numpy as np
import pytest

from bwkeras import convert, freeze, recalibrate
from tests.support.networks import kinds, predict


def trained_looking(make, x, rng):
    """Random recoveries, and moving statistics that are near the real ones but not those."""
    keras.utils.set_random_seed(0)
    model = make(weights=None, input_shape=x.shape[1:], classes=10, classifier_activation=None)
    norms = [layer for layer in model.layers if hasattr(layer, "moving_variance")]
    for norm in norms:
        norm.gamma.assign(rng.uniform(0.3, 0.7, norm.gamma.shape))
        norm.beta.assign(rng.uniform(0, 0.5, norm.beta.shape))
    recalibrate(model, x, verbose=False)
    for norm in norms:
        norm.moving_variance.assign(
            norm.moving_variance.numpy() * rng.uniform(1, 1.2, norm.beta.shape)
        )
    return model


@pytest.mark.filterwarnings("ignore:A batch of .* cannot whiten")
@pytest.mark.filterwarnings("ignore:The frozen model has")
@pytest.mark.slow
def test_convert_train_and_freeze(rng):
    x, unseen = rng.normal(size=(2, 16, 64, 64, 3)).astype("float32")
    model = trained_looking(keras.applications.MobileNetV2, x, rng)
    expected = predict(model, unseen)
    assert expected.reshape(16, 10).std(0).min() > 0.01, "the predictions must depend on the input"

    new = convert(model, data=x, recovery="coloring", verbose=False)
    assert "BatchNormalization" not in kinds(new)
    np.testing.assert_allclose(predict(new, unseen), expected, atol=1e-3)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    new.compile(keras.optimizers.SGD(1e-4, global_clipnorm=1), loss, run_eagerly=True)
    assert np.isfinite(new.train_on_batch(x, rng.integers(10, size=16)))
    trained = predict(new, unseen)
    assert np.isfinite(trained).all()
    assert not np.array_equal(trained, expected)

    frozen = freeze(new)
    assert "BatchWhitening" not in kinds(frozen)
    added = len(kinds(frozen)) - (len(kinds(model)) - kinds(model).count("BatchNormalization"))
    assert added == kinds(model).count("DepthwiseConv2D")
    np.testing.assert_allclose(predict(frozen, unseen), trained, atol=1e-3)

    # A trained coloring is a full matrix. Without one, a feature needs its group's 64 weights.
    depthwise = [x for x in model.layers if isinstance(x, keras.layers.DepthwiseConv2D)]
    with pytest.warns(UserWarning, match=r"parameters, \d+% more"):
        size = freeze(convert(model), check=False).count_params()
    assert size <= model.count_params() + 64 * sum(x.output.shape[-1] for x in depthwise)
