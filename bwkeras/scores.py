"""The Fréchet Inception Distance and the Inception Score of generated images."""

from functools import reduce
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

import bwref
from bwref.internal import (
    as_array,
    check_count,
    frechet_distance,
    inception_score,
    refuse,
    require_finite,
)

__all__ = ["Scorer", "Scores", "inception_v3"]


class Scores(NamedTuple):
    """What a `Scorer` returns.

    Attributes:
        fid: ``‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2 (Σ₁ Σ₂)^½)`` of the features. Lower is better.
        inception_score: ``exp E KL(p(y|x) ‖ p(y))``, as a mean over splits. Higher is better.
        inception_score_deviation: Its standard deviation over the splits.

    Example:
        >>> Scores(12.5, 7.0, 0.1)._asdict()
        {'fid': 12.5, 'inception_score': 7.0, 'inception_score_deviation': 0.1}
    """

    fid: float
    inception_score: float
    inception_score_deviation: float


def inception_v3(channels: int = 3, weights: str | None = "imagenet") -> keras.Model:
    """Keras's InceptionV3 as a feature network for images of any size in [−1, 1].

    Its weights are not those of the 2015 graph behind most published scores, so expect an offset.
    It has been tested only with random weights.

    Args:
        channels: 3, or 1 for grey images.
        weights: ``"imagenet"`` downloads them. Otherwise the path of a file, or None for random.

    Example:
        >>> inception_v3(weights=None).output_shape
        [(None, 2048), (None, 1000)]
    """
    if channels not in (1, 3):
        raise refuse("channels", channels, "1 or 3")
    network = keras.applications.InceptionV3(weights=weights)
    both = keras.Model(network.input, [network.get_layer("avg_pool").output, network.output])
    images = keras.Input((None, None, channels))
    x = layers.Resizing(299, 299)(images)
    return keras.Model(images, both(keras.ops.repeat(x, 3 // channels, axis=-1)), name="inception")


class Scorer:
    """Scores generated images against real ones, whose features it reduces once.

    Scores are comparable only under the same network and the same numbers of images.

    Args:
        real: Images of shape (count, height, width, channels), in the range that the network takes.
        network: A model from images to ``[features, class probabilities]``. By default
            `inception_v3`, which takes images in [−1, 1].
        batch_size: How many images to run at a time.

    Example:
        >>> images = keras.Input((2, 2, 1))
        >>> features = layers.Flatten()(images)
        >>> network = keras.Model(images, [features, layers.Softmax()(features)])
        >>> real = np.random.default_rng(0).uniform(-1, 0, (100, 2, 2, 1))
        >>> round(Scorer(real, network)(real + 0.5).fid, 4)  # 4 × 0.5²
        1.0
    """

    def __init__(self, real: Any, network: Any = None, *, batch_size: int = 250) -> None:
        self._batch_size = check_count("batch_size", batch_size, 1)
        self._shape, self._default = np.shape(real)[1:], network is None
        self._check("real", real)
        self._network = inception_v3(self._shape[-1]) if network is None else network
        self._real, _ = self._summarize(real)

    def __call__(self, generated: Any, *, splits: int = 10) -> Scores:
        """Score images like the real ones. The Inception Score needs them in random order."""
        self._check("generated", generated)
        check_count("splits", splits, 1, (len(generated), "the number of images"))
        moments, probabilities = self._summarize(generated)
        scores = [inception_score(part) for part in np.array_split(probabilities, splits)]
        distance = frechet_distance(self._real, moments)
        return Scores(distance, float(np.mean(scores)), float(np.std(scores)))

    def _check(self, name: str, images: Any) -> None:
        shape = np.shape(images)
        if len(shape) != 4 or shape[0] < 2 or shape[1:] != self._shape:
            like = "" if name == "real" else f", like the real ones of {self._shape}"
            raise refuse(f"{name}.shape", shape, f"(2 or more, height, width, channels){like}")
        require_finite(name, images := np.asarray(as_array(name, images)))
        if self._default and (largest := max(float(images.max()), -float(images.min()))) > 1.01:
            raise ValueError(
                f"InceptionV3 takes images in [−1, 1], but `{name}` reaches {largest:g}. "
                "For 8-bit pixels, pass `images / 127.5 - 1`."
            )

    def _summarize(self, images: Any) -> tuple[bwref.Moments, Any]:
        """The moments of the images' features, and each image's class probabilities."""
        probabilities = []

        def moments(start: int) -> bwref.Moments:
            batch = np.asarray(images[start : start + self._batch_size], np.float32)
            outputs = self._network.predict_on_batch(batch)
            if not isinstance(outputs, list | tuple) or len(outputs) != 2:
                raise ValueError(
                    "`network` must have two outputs: features and class probabilities"
                )
            features, shares = (np.asarray(x, np.float64).reshape(len(batch), -1) for x in outputs)
            if not (shares.min() >= 0 and np.allclose(shares.sum(axis=1), 1, atol=0.02)):
                raise ValueError("The second output of `network` must be probabilities, not logits")
            probabilities.append(shares)
            return bwref.moments(features)

        starts = range(0, len(images), self._batch_size)
        return reduce(bwref.Moments.merge, map(moments, starts)), np.concatenate(probabilities)
