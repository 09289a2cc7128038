"""The BatchWhitening layer: Keras state, configuration and shapes around bwref's step."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import initializers
from numpy.typing import NDArray

from bwkeras._backends import backend, statistics_dtype
from bwkeras.layers import _exporting, _inputs
from bwkeras.layers._running import LayerWithStatistics
from bwref.internal import (
    DEFAULT_GROUP_SIZE,
    RECOVERIES,
    Groups,
    RememberedWhitening,
    Replicas,
    Settings,
    check_axis,
    check_choice,
    estimated_whitening,
    few_samples_message,
    namespace_of,
    published_as,
    refuse,
    scaling_weight,
    static_samples,
    step,
    too_few_samples,
    weight_shape,
)

_REPLACED = "replaced_weights"
_MATRIX_INITIALIZERS = (initializers.Identity, initializers.Orthogonal)


@published_as("bwkeras.layers.batch_whitening")
@keras.saving.register_keras_serializable(package="bwkeras")
class BatchWhitening(LayerWithStatistics):
    """Centres and decorrelates its input, as a replacement for ``BatchNormalization``.

    In training, each group of features is whitened by the batch's own statistics:
    ``xc = x − mean``, ``Σ = xcᵀ xc / m + εI``, ``y = W G xc + β``, where G is the method's
    whitening matrix of Σ. At inference, or when not ``trainable``, moving averages stand in.

    Args:
        axis: The feature axis. Every position on the other axes is a sample.
        momentum: The weight on the old value in the moving averages. With ``"auto"`` it is 0.9
            to 0.99 while the batches differ only by chance, and falls as far as 0 while they
            drift, so that the averages keep up with the weights. A number is the paper's Eq. 2.
        epsilon: The ridge on the diagonal of Σ. It is raised where rounding errors would swamp it.
        center: Whether to add the learned shift ``beta``.
        scale: Whether to multiply by the learned ``gamma``, which is W above.
        method: As for `bwref.whiten`. None means ``"itn-cor"``, which is iterative normalization
            (ItN) of the standardized features, and so ignores their units. ItN whitens only
            partly: with 5 iterations, white input leaves with variance 0.97 in groups of 16, and
            0.59 in groups of 64.
        group_size: Consecutive features whitened together; the last group may be smaller. None
            means one group. Groups of 16 can save time on a CPU.
        shrinkage: How far the batch's correlations are drawn towards zero, as for `bwref.whiten`.
            ``"auto"`` goes by the number of samples, so that with few the layer turns into batch
            norm. None means ``"auto"`` for ``"itn-cor"``, and 0 for every other method.
        iterations: ItN's number of Newton steps, at most 100.
        estimate: What the moving average is taken over: ``"covariance"`` or ``"whitening"``, as
            for `bwref.RunningEstimator`.
        recovery: ``"scale_shift"`` makes ``gamma`` one scale per feature. ``"group_coloring"``
            makes it a matrix for each group, and ``"coloring"`` one matrix across all groups.
        synchronized: Whether to whiten by the statistics of all replicas' batches together.
        beta_initializer: As in ``BatchNormalization``, and so are the regularizers and
            constraints.
        gamma_initializer: As in ``BatchNormalization``. For coloring it gives the diagonal,
            except that ``Identity`` and ``Orthogonal`` give whole matrices.
        moving_mean_initializer: As in ``BatchNormalization``.
        moving_variance_initializer: The diagonal that Σ starts with.
        **kwargs: The arguments of every layer, such as ``name`` and ``dtype``. So that the config
            of a ``BatchNormalization`` loads, ``renorm=False`` and its settings are accepted too.
            Under ``replaced_norm``, `bwkeras.convert` notes the old layer's settings for
            `bwkeras.freeze`, and in the attribute ``replaced_weights`` its weights.

    Call arguments:
        inputs: A tensor of rank 2 or more, which may be ragged. The output has the same shape.
        training: Whether to use, and learn from, the batch's statistics.
        mask: Marks the samples to keep. It has the shape of ``inputs`` without the feature axis,
            or the first axes of that. Masked positions come out as ``beta``.

    Weights:
        For d features in n groups of g, ``beta`` and ``moving_mean`` have shape (d,). ``gamma`` has
        shape (d,), (n, g, g) or (d, d), by the recovery. ``moving_covariance`` or
        ``moving_whitening`` has shape (n, g, g), and starts as identities. A smaller last group is
        padded, which has no effect, and ``method="bn"`` has groups of one. The moving covariance
        includes the shrinkage and the ridge, so inference adds neither. With any shrinkage or
        ``momentum="auto"``, ``moving_steering`` of shape (7, d) comes last. It remembers the
        recent batches, has no part in a prediction, and starts afresh if a file lacks it.
        ``moving_variance`` reads the covariance's diagonal, for code that expects a batch norm.

        Saved weights record their ``method``, ``iterations`` and ``estimate``. A layer that was
        built otherwise refuses them, and names the arguments to pass.

    Few samples:
        Unless its shrinkage is ``"auto"``, the layer warns once, by its name, if a batch has no
        more samples than a group has features. For ItN with up to 5 iterations, it warns only if
        there are also 16 or fewer. It cannot warn under TensorFlow's XLA when the batch size is
        unknown.

    Inference:
        With ``estimate="covariance"``, traced code derives G on every call, which `bwkeras.freeze`
        avoids. Eager code keeps G until the settings or the moving covariance change. It compares
        their values to tell, so on a GPU it waits for the device once per layer, except on JAX.

    Example:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).normal(size=(500, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> y = BatchWhitening(method="zca")(x.astype("float32"), training=True)
        >>> y = keras.ops.convert_to_numpy(y)
        >>> np.allclose(y.T @ y / 500, np.eye(2), atol=1e-2)
        True
    """

    def __init__(
        self,
        axis: int = -1,
        momentum: float | str = "auto",
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        *,
        method: str | None = None,
        group_size: int | None = DEFAULT_GROUP_SIZE,
        shrinkage: float | str | None = None,
        iterations: int = 5,
        estimate: str = "covariance",
        recovery: str = "scale_shift",
        synchronized: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("renorm", False):
            raise refuse("renorm", True, "False, since whitening has no batch renormalization")
        for unused in ("renorm_clipping", "renorm_momentum"):
            kwargs.pop(unused, None)
        replaced_norm = kwargs.pop("replaced_norm", None)
        settings = {
            "method": method,
            "axis": axis,
            "group_size": group_size,
            "epsilon": epsilon,
            "iterations": iterations,
            "estimate": estimate,
            "momentum": momentum,
            "shrinkage": shrinkage,
            "synchronized": synchronized,
        }
        super().__init__(
            settings,
            center,
            scale,
            beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer,
            beta_regularizer=beta_regularizer,
            gamma_regularizer=gamma_regularizer,
            beta_constraint=beta_constraint,
            gamma_constraint=gamma_constraint,
            **kwargs,
        )
        self.recovery = check_choice("recovery", recovery, RECOVERIES)
        self.moving_mean_initializer = initializers.get(moving_mean_initializer)
        self.moving_variance_initializer = initializers.get(moving_variance_initializer)
        self.replaced_norm = replaced_norm
        self.replaced_weights: NDArray[Any] | None = None
        self._warned = False
        self._remembered = RememberedWhitening()

    @property
    def _moving_matrix(self) -> Any:
        return getattr(self, f"moving_{self.estimate}")

    @property
    def moving_variance(self) -> Any:
        """Each feature's moving variance, without ε. It is a tensor, and cannot be assigned."""
        if not (self.built and self.estimate == "covariance"):
            raise AttributeError("Only a built layer with `estimate='covariance'` has variances")
        covariance = self._read(self.moving_covariance)
        xp = namespace_of(covariance)
        variances = Groups.of(self.moving_mean, covariance).unstack(xp, xp.diagonal(covariance))
        return xp.where(variances > self.epsilon, variances - self.epsilon, 0.0)

    def whitening_matrix(self) -> Any:
        """The G that inference goes by, for each group: shape (groups, g, g).

        A smaller last group is padded as the identity is. The learned scale is no part of it.
        """
        if not self.built:
            raise ValueError(f"The layer {self.name!r} is not built: call it, or load its weights")
        state = self._state()
        return estimated_whitening(namespace_of(state.matrix), self._settings, state)

    def build(self, input_shape: Sequence[int | None]) -> None:
        groups = self._settings.groups(input_shape)
        features = groups.features
        coloring = {}
        if self.scale and self.recovery != "scale_shift":
            shape = weight_shape(self.recovery, groups)
            coloring = {"shape": shape, "initializer": self._initial_coloring(groups)}
        self._add_recovery(input_shape, features, **coloring)
        self.moving_mean = self._add_statistic(
            "moving_mean", (features,), self.moving_mean_initializer
        )
        name = f"moving_{self.estimate}"
        setattr(self, name, self._add_statistic(name, groups.shape, self._initial_matrices(groups)))
        self._add_steering(self._settings, features)

    def _initial_matrices(self, groups: Groups) -> Callable[..., Any]:
        def initializer(shape: tuple[int, int, int], dtype: str) -> Any:
            variances = backend.tensor(
                self.moving_variance_initializer((groups.features,), dtype=dtype), dtype
            )
            xp = namespace_of(variances)
            diagonals = variances if self.estimate == "covariance" else 1 / xp.sqrt(variances)
            padding = 1 - groups.stack(xp, backend.tensor(np.ones(groups.features), dtype))
            return xp.diagonal_matrix(groups.stack(xp, diagonals) + padding)

        return initializer

    def _initial_coloring(self, groups: Groups) -> Callable[..., Any]:
        def initializer(shape: tuple[int, ...], dtype: str) -> Any:
            def draw(*lengths: int) -> Any:
                return backend.tensor(self.gamma_initializer(lengths, dtype=dtype), dtype)

            if not isinstance(self.gamma_initializer, _MATRIX_INITIALIZERS):
                scales = draw(groups.features)
                return scaling_weight(namespace_of(scales), scales, shape)
            if len(shape) == 2:
                return draw(*shape)
            shapes = [part.shape for part in groups.unpad(keras.ops.zeros(shape))]
            parts = [keras.ops.broadcast_to(draw(*each[1:]), each) for each in shapes]
            return groups.pad(namespace_of(parts[0]), parts)

        return initializer

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        check_axis(self.axis, input_shape)
        return input_shape

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if _inputs.is_ragged(inputs):
            mask = _inputs.ragged_values(mask)
            return _inputs.map_ragged(lambda x: self._whiten(x, training, mask), inputs, self.axis)
        return self._whiten(inputs, training, mask)

    def _whiten(self, inputs: Any, training: bool | None, mask: Any) -> Any:
        inputs, mask = self._checked(inputs, mask)
        x, gamma, beta = self._read_batch(inputs), self._read(self.gamma), self._read(self.beta)
        xp, settings, state = namespace_of(x), self._settings, self._state()
        if training and self.trainable:
            replicas = backend.replicas(x, settings.synchronized)
            if not self._warned:
                self._warn_if_few_samples(settings, x, replicas)
            y, state = step.train(xp, settings, x, gamma, beta, state, mask, replicas)
            self._assign(state)
        else:
            if _exporting.is_exporting():
                xp, x = xp.without_tf32(), self._read(x)
                whitening = xp.array_like(_exporting.untraced(self._whitening_in_numpy), x)
            else:
                # Recognizing the statistics waits for the device, which a training step must not.
                waits = bool(training) and xp.accelerated
                derive = estimated_whitening if waits else self._remembered
                whitening = derive(xp, settings, state)
            y = step.infer(xp, settings, x, gamma, beta, state, mask, whitening)
        return backend.tensor(y, self.compute_dtype)

    def _warn_if_few_samples(self, settings: Settings, x: Any, replicas: Replicas | None) -> None:
        count, known = static_samples(settings, x.shape, replicas)
        size = self._moving_matrix.shape[-1]
        if not 0 < count <= (most := too_few_samples(settings, size)):
            return
        samples = count if known else f"{most} or fewer"
        message = f"{few_samples_message(samples, size)} (Layer {self.name!r})"
        if known:
            self._warned = True
            warnings.warn(message, stacklevel=1)
        else:
            copies = replicas.count if replicas and settings.synchronized else 1
            namespace_of(x).warn_when_few(x, settings.axis, most // copies, message)

    def _read_batch(self, inputs: Any) -> Any:
        """A batch in the half precision that the output will have stays in it."""
        dtype = self.compute_dtype
        narrow = dtype in ("float16", "bfloat16") and statistics_dtype(self) == "float32"
        if narrow and keras.backend.standardize_dtype(inputs.dtype) == dtype:
            return backend.tensor(inputs, dtype)
        return self._read(inputs)

    def _whitening_in_numpy(self) -> NDArray[Any]:
        return np.asarray(keras.ops.convert_to_numpy(self.whitening_matrix()))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.replaced_weights is not None:
            store[_REPLACED] = self.replaced_weights

    def load_own_variables(self, store: Any) -> None:
        entries = {key: store[key] for key in list(store.keys())}
        replaced = entries.pop(_REPLACED, None)
        super().load_own_variables(entries)
        self.replaced_weights = None if replaced is None else np.array(replaced)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "recovery": self.recovery}
        for name in ("moving_mean_initializer", "moving_variance_initializer"):
            config[name] = initializers.serialize(getattr(self, name))
        if self.replaced_norm:
            # Loading must not need a user's own constraint or initializer, which is not in use.
            stock = {name: x for name, x in self.replaced_norm.items() if not _is_users_own(x)}
            config["replaced_norm"] = keras.saving.serialize_keras_object(stock)
        return config


def _is_users_own(value: Any) -> bool:
    return callable(value) and not type(value).__module__.startswith("keras.")
