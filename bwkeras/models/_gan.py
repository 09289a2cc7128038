"""Adversarial training as a model that trains with `fit`."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from bwkeras._backends import backend
from bwkeras.models._parts import Tensor
from bwref.internal import check_choice, check_count, published_as

# The cost of a logit that should be high: to the discriminator, and to the generator.
_LOSSES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "hinge": (lambda logit: ops.relu(1 - logit), lambda logit: -logit),
    "non_saturating": (lambda logit: ops.softplus(-logit), lambda logit: ops.softplus(-logit)),
}


@published_as("bwkeras.models.gan")
@keras.saving.register_keras_serializable(package="bwkeras")
class GAN(keras.Model):
    """A generator and a discriminator that train against each other with ``fit``.

    A step of ``fit`` splits its batch of real images into ``n_dis`` parts, updates the
    discriminator once on each, and then the generator once. So give ``fit`` a batch size of
    ``n_dis × batch_size``, images in the generator's range, and labels if it is conditional.

    With logits r for real and f for generated images, the discriminator's and the generator's
    losses are the means of:

    - ``"hinge"``: ``max(0, 1 − r) + max(0, 1 + f)``, and ``−f``
    - ``"non_saturating"``: ``softplus(−r) + softplus(f)``, and ``softplus(−f)``

    It saves and resumes with both optimizers. It trains on every backend and under
    ``MirroredStrategy``, and refuses ``torch.distributed``.

    Args:
        generator: A model from noise, or from ``[noise, labels]``, to images.
        discriminator: A model from images, or from ``[images, labels]``, to one logit each.
        n_dis: The discriminator's updates for each of the generator's.
        batch_size: The images generated for an update of the discriminator, over all replicas.
        generator_batch_size: Those for an update of the generator; by default as many.
        seed: Fixes the noise.
        **kwargs: The arguments of every model, such as ``name``.

    Example:
        >>> from bwkeras import layers, models
        >>> shape = (8, 8, 1)
        >>> gan = GAN(
        ...     models.generator(shape, lambda: layers.BatchWhitening(group_size=4), width=8),
        ...     models.discriminator(shape, width=8),
        ... )
        >>> gan.compile(loss="hinge")
        >>> sorted(gan.fit(np.zeros((64, *shape)), batch_size=64, verbose=0).history)
        ['discriminator_loss', 'generator_loss']
        >>> gan.sample_grid(2, 3).shape
        (16, 24, 1)
    """

    def __init__(
        self,
        generator: keras.Model,
        discriminator: keras.Model,
        *,
        n_dis: int = 1,
        batch_size: int = 64,
        generator_batch_size: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        counts = [len(getattr(each, "inputs", None) or []) for each in (generator, discriminator)]
        if counts not in ([1, 1], [2, 2]):
            raise ValueError(
                "The generator and the discriminator must start from a `keras.Input`, and either "
                f"both or neither from a second one for labels. Received: {counts} inputs"
            )
        self.generator, self.discriminator = generator, discriminator
        self.conditional = counts == [2, 2]
        self.n_dis = check_count("n_dis", n_dis, 1)
        self.batch_size = check_count("batch_size", batch_size, 1)
        size = batch_size if generator_batch_size is None else generator_batch_size
        self.generator_batch_size = check_count("generator_batch_size", size, 1)
        self.seed, self._seeds = seed, keras.random.SeedGenerator(seed)
        self._means = [keras.metrics.Mean(f"{x}_loss") for x in ("discriminator", "generator")]
        self.built = True

    @property
    def metrics(self) -> list[Any]:
        return list(self._means)

    def compile(
        self,
        generator_optimizer: Any = None,
        discriminator_optimizer: Any = None,
        loss: str = "hinge",
        **kwargs: Any,
    ) -> None:
        """Choose the optimizers and the loss.

        Args:
            generator_optimizer: By default Adam with rate 2e-4, β₁ = 0 and β₂ = 0.9.
            discriminator_optimizer: Another instance; by default a copy of the generator's.
            loss: ``"hinge"`` or ``"non_saturating"``.
            **kwargs: ``jit_compile``, ``run_eagerly`` and ``steps_per_execution``.
        """
        self._loss_name = check_choice("loss", loss, tuple(_LOSSES))
        first = keras.optimizers.get(generator_optimizer or keras.optimizers.Adam(2e-4, 0.0, 0.9))
        second = keras.optimizers.get(discriminator_optimizer or keras.optimizers.serialize(first))
        if first is second:
            raise ValueError("The generator and the discriminator each need an optimizer instance")
        members = []
        for optimizer, network in ((first, self.generator), (second, self.discriminator)):
            scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            if network.dtype_policy.name == "mixed_float16" and not scales:
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            if not optimizer.built:
                optimizer.build(network.trainable_weights)
            members.append(optimizer)
        super().compile(Optimizers(*members), auto_scale_loss=False, **kwargs)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        return self.generator(inputs, training=training)

    def train_step(self, *arguments: Any) -> Any:
        return backend.train_step(self, self._step, *arguments)

    def _step(self, data: Any) -> dict[str, Tensor]:
        images, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
        if weights is not None:
            raise ValueError("A GAN takes no sample or class weights")
        if self.conditional and labels is None:
            raise ValueError("A conditional GAN needs labels: call `fit(images, labels)`")
        images = ops.cast(images, self.discriminator.inputs[0].dtype)
        labels = ops.cast(ops.reshape(labels, (-1,)), "int32") if self.conditional else None
        for part in range(self.n_dis):
            self._means[0].update_state(self._update_discriminator(images, labels, part))
        self._means[1].update_state(self._update_generator(labels))
        return {mean.name: mean.result() for mean in self._means}

    def _update_discriminator(self, images: Tensor, labels: Tensor, part: int) -> Tensor:
        noise, *fake_labels = self._draw(self.batch_size, labels)
        fake = ops.stop_gradient(_run(self.generator, [noise, *fake_labels]))
        count, cost = noise.shape[0], _LOSSES[self._loss_name][0]
        reals = [images, labels] if self.conditional else [images]
        inputs = [
            ops.concatenate([ops.cast(made, real.dtype), real[part :: self.n_dis]])
            for made, real in zip([fake, *fake_labels], reals, strict=True)
        ]

        def loss() -> Tensor:
            logits = ops.cast(_run(self.discriminator, inputs), "float32")
            return _mean(cost(-logits[:count])) + _mean(cost(logits[count:]))

        return self._descend(1, self.discriminator, loss)

    def _update_generator(self, labels: Tensor) -> Tensor:
        noise, *fake_labels = self._draw(self.generator_batch_size, labels)

        def loss() -> Tensor:
            fake = _run(self.generator, [noise, *fake_labels])
            logits = ops.cast(_run(self.discriminator, [fake, *fake_labels]), "float32")
            return _mean(_LOSSES[self._loss_name][1](logits))

        return self._descend(0, self.generator, loss)

    def _descend(self, member: int, network: keras.Model, loss: Callable[[], Tensor]) -> Tensor:
        optimizer, weights = self.optimizer.members[member], network.trainable_weights
        return backend.descend(self, optimizer, weights, lambda: sum(network.losses, loss()))

    def _draw(self, count: int, labels: Tensor) -> list[Tensor]:
        """This replica's share of the noise and, to keep their frequencies, the real labels."""
        index, replicas = backend.replica_in_fit()
        count = -(-count // replicas)
        shape = (replicas, count, *self.generator.inputs[0].shape[1:])
        noise = keras.random.normal(shape, seed=self._seeds)[index]
        if labels is None:
            return [noise]
        labels = ops.pad(labels, [(0, 1)])  # A replica's share of the last batch may be empty.
        rows = ops.arange(count) % ops.maximum(ops.shape(labels)[0] - 1, 1)
        return [noise, ops.take(labels, rows)]

    def sample(
        self, count: int, labels: Sequence[int] | None = None, *, seed: int | None = 0
    ) -> NDArray[Any]:
        """Generate ``count`` images, by the moving statistics.

        Args:
            count: The number of images.
            labels: For a conditional generator, their classes, which are repeated to that number.
            seed: Fixes the noise.
        """
        if self.conditional != (labels is not None):
            raise ValueError("`labels` must be given for a conditional generator, and only for one")
        shape = (check_count("count", count, 1), *self.generator.inputs[0].shape[1:])
        inputs: Any = np.random.default_rng(seed).standard_normal(shape, np.float32)
        if labels is not None:
            inputs = [inputs, np.resize(labels, count)]
        return np.asarray(self.generator.predict(inputs, batch_size=250, verbose=0))

    def sample_grid(self, rows: int = 8, columns: int = 8, *, seed: int | None = 0) -> NDArray[Any]:
        """One ``uint8`` picture of samples in [−1, 1]. If conditional, row i shows class i."""
        labels = np.arange(rows).repeat(columns).tolist() if self.conditional else None
        images = self.sample(rows * columns, labels, seed=seed)
        _, height, width, channels = images.shape
        tiles = images.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
        pixels = np.rint(127.5 * (np.clip(tiles, -1, 1) + 1)).astype(np.uint8)
        return np.asarray(pixels.reshape(rows * height, columns * width, channels))

    def save_own_variables(self, store: Any) -> None:
        # Keras leaves seeds out, so a resumed run would draw its first noise again.
        store["seeds"] = self._seeds.state.numpy()

    def load_own_variables(self, store: Any) -> None:
        self._seeds.state.assign(np.asarray(store["seeds"]).astype(self._seeds.state.dtype))

    def get_config(self) -> dict[str, Any]:
        names = ("name", "n_dis", "batch_size", "generator_batch_size", "seed")
        networks = {"generator": self.generator, "discriminator": self.discriminator}
        return {
            **{n: getattr(self, n) for n in names},
            **keras.saving.serialize_keras_object(networks),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GAN":
        return cls(**keras.saving.deserialize_keras_object(config))

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        members = [keras.optimizers.serialize(member) for member in self.optimizer.members]
        return {"optimizers": members, "loss": self._loss_name}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        first, second = config["optimizers"]
        self.compile(first, second, config["loss"])


class Optimizers(keras.optimizers.Optimizer):
    """Built optimizers as the one that Keras saves, restores and carries through a JAX step."""

    def __init__(self, *members: Any) -> None:
        super().__init__(learning_rate=0.0)
        self.members = members
        self.built = True

    @property
    def variables(self) -> list[Any]:
        return [variable for member in self.members for variable in member.variables]

    @property
    def iterations(self) -> Any:
        return self.members[0].iterations

    @property
    def learning_rate(self) -> Any:
        return self.members[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        for member in self.members:
            member.learning_rate = value


def _run(network: keras.Model, inputs: list[Tensor]) -> Tensor:
    return network(inputs if len(inputs) > 1 else inputs[0], training=True)


def _mean(values: Tensor) -> Tensor:
    """0 for no values, as in a last batch of fewer than ``n_dis`` images."""
    return ops.sum(values) / ops.maximum(ops.cast(ops.size(values), "float32"), 1.0)
