"""Batch whitening as a Flax NNX module. It needs no Keras."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

try:
    import jax
    import jax.numpy as jnp
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError("bwref.flax needs Flax: in a clone, run `pip install '.[flax]'`") from error

from bwref._arrays.checks import check_axis, check_choice, check_count, refuse
from bwref._arrays.namespaces import namespace_of
from bwref._arrays.replicas import Replicas
from bwref._batch import step, stored
from bwref._batch.recovery import RECOVERIES, scaling_weight, weight_shape
from bwref._batch.running import estimated_whitening, initial_state, state_from
from bwref._batch.settings import (
    DEFAULT_GROUP_SIZE,
    DEFAULT_METHOD,
    Settings,
    default_epsilon,
    few_samples_for_layer,
)
from bwref._batch.steering import steering_shape
from bwref._matrices.methods import METHODS, canonical_name

__all__ = ["BatchWhitening"]

_SETTINGS = tuple(field.name for field in fields(Settings) if field.name != "synchronized")
_ESTIMATES = ("covariance", "whitening")

_STAMPED_METHODS = ("itn-cor", "zca-cor", "pca-cor", *stored.METHODS_OF_VERSION_0_1)
"""The built-in methods, in the order that a state records them by. Only ever append.

Flax has no hook for loading, and traced code can read only shapes. So the length of the variable
``method_stamp`` is the method's place here, or for a registered one a checksum of its name. That of
``iterations_stamp`` is ItN's iterations. Version 0.1 had no stamps, so a method that it lacked also
stands in the key of the running matrices, where ``nnx.update`` meets it.
"""


class BatchWhitening(nnx.Module):
    """Centres and decorrelates its input, in place of ``nnx.BatchNorm``.

    In training, each group of features is whitened by the batch's own statistics:
    ``y = W G (x − mean) + bias``, where G is the method's whitening matrix of the group's
    covariance. After ``eval()``, running averages stand in. They are the ``nnx.BatchStat``
    variables ``mean`` and, by the name of the estimate, ``covariance`` or ``whitening``. For a
    ``-cor`` or a registered method, the state has a key such as ``covariance_itn_cor``.

    ``method_stamp`` and ``iterations_stamp`` record those settings, and a module that was built
    otherwise refuses the state, at the latest when it is called. With any shrinkage or
    ``momentum="auto"``, ``steering`` remembers the recent batches. ``nnx.update`` takes a state
    that lacks these. A number as ``momentum`` with ``shrinkage=0`` gives exactly the variables of
    version 0.2, for ``nnx.merge`` and Orbax. Those record only a ``-cor`` or a registered method.

    Args:
        num_features: The length of the feature axis.
        use_running_average: Whether to go by the running averages. ``train()``, ``eval()`` and
            ``nnx.view`` set it, and a call can override it.
        axis: The feature axis. Every position on the other axes is a sample.
        momentum: The weight on the old value in the running averages. With ``"auto"`` it is 0.9
            to 0.99 while the batches differ only by chance, and falls as far as 0 while they drift.
        epsilon: The ridge on the covariance's diagonal. It is raised where rounding would swamp it.
            None means ``nnx.BatchNorm``'s 1e-5 for a ``-cor`` method, and 1e-3 for the others.
        axis_name: An axis of ``vmap``, ``pmap`` or ``shard_map`` whose batches are whitened as one.
            A batch that is sharded under ``jit`` needs none.
        method: As for `bwref.whiten`. The default ignores the features' units. A state that
            version 0.1 stored with its default is refused, and loads with ``method="itn"``.
        group_size: Consecutive features whitened together; the last group may be smaller. None
            means one group. Groups of 16 can save time on a CPU.
        shrinkage: How far the batch's correlations are drawn towards zero, as for `bwref.whiten`.
            ``"auto"`` goes by the number of samples, so that with few the module turns into batch
            norm. None means ``"auto"`` for ``"itn-cor"``, and 0 for every other method.
        iterations: ItN's number of Newton steps.
        estimate: What is averaged: ``"covariance"`` or ``"whitening"``.
        recovery: ``"scale_shift"`` makes ``scale``, which is W above, one number per feature.
            ``"group_coloring"`` makes it a matrix for each group, of shape (groups, g, g), and
            ``"coloring"`` one d × d matrix across all groups.
        dtype: Of the output; by default that of the input and the variables together. Statistics
            are never narrower than float32.
        param_dtype: As in ``nnx.BatchNorm``, and so are ``use_bias``, ``use_scale``, ``bias_init``,
            ``bias_metadata``, ``scale_metadata``, ``axis_index_groups`` and ``rngs``.
        scale_init: As in ``nnx.BatchNorm``. For coloring it gives the diagonal.
        use_fast_variance: Has no effect, since the batch is always centred first.
        promote_dtype: As in ``nnx.BatchNorm``, but it does not narrow the running averages.

    Call arguments:
        x: An array of any rank; a vector is one sample. The output has the same shape.
        use_running_average: Overrides the attribute.
        mask: Marks the samples to keep. It has the shape of ``x`` without the feature axis, or
            broadcasts to ``x``; a sample is then left out if any of its features is. Masked
            positions come out as ``bias``.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(500, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> y = BatchWhitening(2, method="zca", rngs=nnx.Rngs(0))(x)
        >>> np.allclose(y.T @ y / 500, np.eye(2), atol=1e-2)
        True
    """

    promote_dtype: Callable[..., Any] | None = None  # A module pickled by version 0.1 has none.
    shrinkage: float | str | None = 0  # One pickled by version 0.1 or 0.2 has none.

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        axis: int = -1,
        momentum: float | str = "auto",
        epsilon: float | None = None,
        axis_name: Any = None,
        method: str = DEFAULT_METHOD,
        group_size: int | None = DEFAULT_GROUP_SIZE,
        shrinkage: float | str | None = None,
        iterations: int = 5,
        estimate: str = "covariance",
        recovery: str = "scale_shift",
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Callable[..., Any] = nnx.initializers.zeros,
        scale_init: Callable[..., Any] = nnx.initializers.ones,
        bias_metadata: Mapping[str, Any] | None = None,
        scale_metadata: Mapping[str, Any] | None = None,
        axis_index_groups: Any = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = features = check_count("num_features", num_features, 1)
        epsilon = default_epsilon(canonical_name(method)) if epsilon is None else epsilon
        settings = Settings(
            method, axis, group_size, epsilon, iterations, shrinkage, estimate, momentum
        )
        for name in _SETTINGS:
            setattr(self, name, getattr(settings, name))
        self.recovery = check_choice("recovery", recovery, RECOVERIES)
        self.use_running_average, self.axis_name = use_running_average, axis_name
        self.axis_index_groups = axis_index_groups and tuple(map(tuple, axis_index_groups))
        self.dtype, self.param_dtype = dtype, param_dtype
        self.use_bias, self.use_scale = use_bias, use_scale
        self.use_fast_variance, self.promote_dtype = use_fast_variance, promote_dtype
        groups = settings.groups_of(features)

        scale = bias = None
        if use_scale:
            values = scale_init(rngs.params(), (features,), param_dtype)
            values = scaling_weight(namespace_of(values), values, weight_shape(recovery, groups))
            scale = nnx.Param(values, **(scale_metadata or {}))
        if use_bias:
            values = bias_init(rngs.params(), (features,), param_dtype)
            bias = nnx.Param(values, **(bias_metadata or {}))
        self.scale, self.bias = nnx.data(scale), nnx.data(bias)
        like = jnp.zeros((), _wide(param_dtype))
        state = initial_state(namespace_of(like), groups, like)
        self.mean = nnx.BatchStat(state.mean)
        setattr(self, _matrix_key(estimate, settings.method), nnx.BatchStat(state.matrix))
        if settings.needs_steering:
            self.steering = nnx.BatchStat(jnp.zeros(steering_shape(features), like.dtype))
        is_like_version_0_2 = shrinkage == 0 and not settings.needs_steering
        if not (is_like_version_0_2 and settings.method in stored.METHODS_OF_VERSION_0_1):
            self.method_stamp = nnx.BatchStat(jnp.zeros(_stamp_length(settings.method), like.dtype))
        if not is_like_version_0_2:
            length = stored.meaning(settings.method, iterations).get("iterations", 1)
            self.iterations_stamp = nnx.BatchStat(jnp.zeros(length, like.dtype))

    def __getattr__(self, name: str) -> Any:
        # `covariance` and `whitening` name the running matrices, whatever their key in the state.
        attributes = vars(self)
        if name in _ESTIMATES and (key := _matrix_key(name, attributes["method"])) in attributes:
            return attributes[key]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _graph_node_set_key(self, key: str, value: Any) -> None:
        """Flax calls this when ``nnx.update`` meets a key that the module lacks."""
        estimate, _, method = key.partition("_")
        if estimate in _ESTIMATES:
            found = {"estimate": estimate} | (
                {"method": method.replace("_", "-")} if method else {}
            )
            stored.require_same({"method": self.method, "estimate": self.estimate}, found)
        super()._graph_node_set_key(key, value)

    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
        """Whiten ``x``, and in training move the running averages."""
        infers = self.use_running_average if use_running_average is None else use_running_average
        if infers is None:
            allowed = "True or False in the constructor, in the call, or by `train()` or `eval()`"
            raise refuse("use_running_average", None, allowed)
        settings = self._settings()
        x = jnp.asarray(x)
        if jnp.iscomplexobj(x):
            raise refuse("x.dtype", x.dtype, "a real type")
        if x.ndim == 1 and settings.axis in (0, -1):
            # One sample, as under `vmap`.
            rows = x[:, None] if settings.axis == 0 else x[None]
            mask = None if mask is None else jnp.all(jnp.asarray(mask, bool))[None]
            return self(rows, infers, mask=mask).reshape(-1)
        if check_axis(settings.axis, x.shape) != self.num_features:
            allowed = f"of length num_features={self.num_features} along axis {settings.axis}"
            raise refuse("x.shape", x.shape, allowed)

        variables = [self.scale, self.bias, self.mean, getattr(self, settings.estimate)]
        variables += [self.steering] if hasattr(self, "steering") else []
        values: list[Any] = [None if each is None else each[...] for each in variables]
        with jax.numpy_dtype_promotion("standard"):
            deciding = values
            if self.promote_dtype:
                x, _, _, *deciding = self.promote_dtype(
                    (x, *values[2:4], *values[:2]), dtype=self.dtype
                )
                values[:2] = deciding
            result = self.dtype or jnp.result_type(x, *(v for v in deciding if v is not None))
            wide = _wide(jnp.result_type(x, result, values[2]))
        # A batch in the half precision that the output will have stays in it.
        x = x if x.dtype == result and wide == jnp.float32 else x.astype(wide)
        values = [None if each is None else each.astype(wide) for each in values]
        scale, bias, *state = values
        arguments = (namespace_of(x), settings, x, scale, bias, state_from(*state))
        mask = None if mask is None else _of_samples(jnp.asarray(mask, bool), x, settings.axis)
        if infers:
            return jnp.astype(step.infer(*arguments, mask), result)

        replicas = self._replicas()
        if message := few_samples_for_layer(settings, x.shape, replicas):
            warnings.warn(message, stacklevel=2)
        y, new = step.train(*arguments, mask, replicas)
        for variable, value in zip(variables[2:], new, strict=True):
            variable[...] = value.astype(variable.dtype)
        return jnp.astype(y, result)

    def whitening_matrix(self) -> Any:
        """The G that inference goes by, for each group: shape (groups, g, g).

        A smaller last group is padded as the identity is. The learned scale is no part of it.
        """
        settings = self._settings()
        matrix = getattr(self, settings.estimate)[...]
        state = state_from(self.mean[...], matrix.astype(_wide(matrix.dtype)))
        return estimated_whitening(namespace_of(matrix), settings, state)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For ``nnx.view``.

        Args:
          use_running_average: Whether to go by the running averages.
        """
        # `nnx.view_info` reads the docstring, and needs its argument indented by two spaces.
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _settings(self) -> Settings:
        """From the attributes. A state whose stamps tell of other settings is refused."""
        given = {name: getattr(self, name) for name in _SETTINGS}
        settings = Settings(**given, synchronized=self.axis_name is not None)
        found: dict[str, Any] = {"method": settings.method}
        if hasattr(self, "method_stamp"):
            by_length = {_stamp_length(name): name for name in (*METHODS, settings.method)}
            found["method"] = by_length.get(self.method_stamp.shape[-1], "<a registered method>")
        if hasattr(self, "iterations_stamp"):
            found = stored.meaning(found["method"], self.iterations_stamp.shape[-1])
        stored.require_same(stored.meaning(settings.method, settings.iterations), found)
        return settings

    def _replicas(self) -> Replicas | None:
        if self.axis_name is None:
            return None
        groups = self.axis_index_groups
        count = len(groups[0]) if groups else jax.lax.axis_size(self.axis_name)
        return Replicas(
            count, partial(jax.lax.psum, axis_name=self.axis_name, axis_index_groups=groups)
        )


def _matrix_key(estimate: str, method: str) -> str:
    is_old = method in stored.METHODS_OF_VERSION_0_1
    return estimate if is_old else f"{estimate}_{method.replace('-', '_')}"


def _stamp_length(method: str) -> int:
    if method in _STAMPED_METHODS:
        return _STAMPED_METHODS.index(method) + 1
    return 16 + zlib.crc32(method.encode()) % 1009


def _wide(dtype: Any) -> Any:
    return jnp.float64 if jax.dtypes.canonicalize_dtype(dtype) == jnp.float64 else jnp.float32


def _of_samples(mask: Any, x: Any, axis: int) -> Any:
    """A mask in either form, as one without the feature axis."""
    axis %= x.ndim
    positions = x.shape[:axis] + x.shape[axis + 1 :]
    if mask.shape == positions:
        return mask
    lengths = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(have not in (1, need) for have, need in lengths):
        raise refuse("mask.shape", mask.shape, f"{positions}, or one that broadcasts to {x.shape}")
    return mask.reshape((1,) * (x.ndim - mask.ndim) + mask.shape).all(axis)
