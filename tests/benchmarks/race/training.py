"""One whole schedule of a small CNN, in Keras's `fit` on TensorFlow."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from bwkeras.layers import BatchWhitening, PatchWhitening
from tests.benchmarks.race.muon import Muon
from tests.benchmarks.whole_steps import CLASSES, NETWORKS

BATCH_SIZE, MOMENTUM, WARM_UP, SHIFT = 128, 0.9, 0.1, 2
# Keras's default of 0.99 lags behind schedules as short as these, which would flatter whitening.
BATCH_NORM_MOMENTUM = 0.9


class Recipe(NamedTuple):
    """What a contender does to the network, and what trains it. The layers have their defaults."""

    whitened: bool = False  # at every norm
    patches: bool = False
    optimizer: str = "sgd"


class Run(NamedTuple):
    network: str
    recipe: Recipe
    epochs: int
    rate: float
    decay: float
    seed: int = 0


def scaled(images):
    return (tf.cast(images, tf.float32) - 120) / 64


def network(name, recipe, images):
    """``images`` are what a `PatchWhitening` adapts to."""
    stack = [keras.Input(images.shape[1:])]
    for index, (_, width, stride) in enumerate(NETWORKS[f"{name} CNN"].blocks):
        if recipe.patches and index == 0:
            # The same first convolution, in two factors of which only the second learns.
            patches = PatchWhitening(3, stride, "same")
            patches.adapt(scaled(images[:1000]))
            stack += [patches, layers.Conv2D(width, 1, use_bias=False)]
        else:
            stack.append(layers.Conv2D(width, 3, stride, "same", use_bias=False))
        if recipe.whitened:
            stack.append(BatchWhitening())
        else:
            stack.append(layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM))
        stack.append(layers.ReLU())
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)])


class Triangle(keras.optimizers.schedules.LearningRateSchedule):
    """A rate that rises linearly to its peak, and then falls to zero."""

    def __init__(self, peak, steps):
        self.peak, self.steps = peak, steps

    def __call__(self, step):
        step = tf.cast(step, tf.float32)
        height = tf.minimum((step + 1) / WARM_UP, (self.steps - step) / (1 - WARM_UP))
        return self.peak * height / self.steps


def steps_of(run, examples):
    return run.epochs * (len(examples.labels) // BATCH_SIZE)


def compiled(run, examples):
    """The untrained model. Only the kernels of convolutions decay."""
    keras.utils.set_random_seed(run.seed)
    model = network(run.network, run.recipe, examples.images)
    rate = Triangle(run.rate, steps_of(run, examples))
    if run.recipe.optimizer == "muon":
        optimizer = Muon(rate, MOMENTUM, weight_decay=run.decay)
    else:
        optimizer = keras.optimizers.SGD(rate, MOMENTUM, nesterov=True, weight_decay=run.decay)
    optimizer.exclude_from_weight_decay([x for x in model.trainable_weights if x.ndim != 4])
    model.compile(optimizer, keras.losses.CategoricalCrossentropy(True, label_smoothing=0.1))
    return model


def batches(examples, run):
    """Shuffled batches. To augment one, it is shifted as a whole, and half of it is mirrored."""
    rng, (count, side) = np.random.default_rng(run.seed), examples.images.shape[:2]
    padded = tf.pad(examples.images, [(0, 0), (SHIFT, SHIFT), (SHIFT, SHIFT), (0, 0)], "reflect")
    labels = tf.one_hot(examples.labels, CLASSES)
    orders = [rng.permutation(count)[: count - count % BATCH_SIZE] for _ in range(run.epochs)]
    chosen = np.reshape(orders, (-1, BATCH_SIZE))
    corners = rng.integers(2 * SHIFT + 1, size=(len(chosen), 2))

    def batch(chosen, corner):
        x = tf.slice(tf.gather(padded, chosen), [0, corner[0], corner[1], 0], [-1, side, side, -1])
        mirrored, kept = tf.split(x, 2)
        return scaled(tf.concat([tf.reverse(mirrored, [2]), kept], 0)), tf.gather(labels, chosen)

    options = tf.data.Options()
    options.autotune.enabled = False  # On one core, `fit` would wait for the tuner's thread to end.
    dataset = tf.data.Dataset.from_tensor_slices((chosen, corners)).map(batch)
    return dataset.prefetch(2).with_options(options)


def trained(run, examples):
    model = compiled(run, examples)
    model.fit(batches(examples, run), shuffle=False, verbose=0)
    return model


def accuracy(model, examples):
    """In percent."""
    parts = np.array_split(examples.images, max(1, len(examples.labels) // 250))
    logits = np.concatenate([model.predict_on_batch(scaled(part)) for part in parts])
    return 100 * float(np.mean(logits.argmax(axis=1) == examples.labels))
