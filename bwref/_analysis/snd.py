"""Stochastic normalization disturbance (SND): how much a sample's output depends on its batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._analysis import layers
from bwref._arrays.checks import check_axis, check_count, refuse
from bwref._arrays.inputs import as_array, read, require_finite, require_values
from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._batch.settings import Settings
from bwref._batch.step import plan_for
from bwref._naming import published_as

Normalizer = str | Callable[[Any], Any]

_Normalize = Callable[[Array, NDArray[np.intp]], Array]
"""From a batch and the numbers of some of its feature vectors to their outputs."""

_EXAMPLES_PER_PROBE = 50
"""Probes share a batch, and so one decomposition, up to one for this many examples.

They are the part of the batch that does not vary, so at this share the SND comes out 1% low.
"""


@published_as("bwref.disturbance")
class Disturbance(NamedTuple):
    """The SND, and what it was computed from.

    Attributes:
        snd: The mean of ``per_sample``.
        standard_error: Of ``snd``, from the choice of both probes and batches. NaN for one probe.
        scale: The mean length of an output. A method that shrinks its output, as ItN does in
            wide groups, shrinks its SND too, so compare ``snd / scale`` as well.
        per_sample: Each probe's SND; shape (num_samples,).
        outputs: Each probe's output in each batch; shape (num_batches, num_samples, features).
        probes: Each probe's index in the data, without the feature axis, as a NumPy array of
            shape (num_samples, rank − 1).

    Example:
        >>> data = np.random.default_rng(0).normal(size=(1000, 16))
        >>> details = snd_details(data, "bn", batch_size=100, num_batches=50, rng=0)
        >>> round(details.snd / details.scale, 1), details.per_sample.shape
        (0.1, (20,))
    """

    snd: float
    standard_error: float
    scale: float
    per_sample: Any
    outputs: Any
    probes: NDArray[np.intp]


def snd(
    data: Any,
    method: Normalizer,
    *,
    batch_size: int,
    group_size: int | None = None,
    num_batches: int = 200,
    num_samples: int = 20,
    epsilon: float = 1e-3,
    iterations: int = 5,
    shrinkage: float | str | None = 0,
    rng: Any = None,
    axis: int | None = None,
) -> float:
    """The stochastic normalization disturbance: Eq. 3 of Huang et al. (2020).

    A probe x is normalized as a part of s random batches, which gives outputs ``y₁ … yₛ``. Its
    disturbance is the mean of ``‖yᵢ − mean y‖``, and the SND is the mean over N probes.

    Batches are drawn without replacement. Up to one probe for every 50 examples share a batch, and
    so one decomposition. That lowers the SND by at most 1%.

    Args:
        data: Examples along the first axis. Batches are made of whole examples. In feature maps,
            a probe is the feature vector at one position of its example.
        method: As for `whiten`, and so are ``group_size``, ``epsilon``, ``iterations``,
            and ``shrinkage``. Or a function from a batch to its normalized batch, of the same
            shape. Or a layer or module of Keras, PyTorch or Flax, with its own settings, scale and
            shift. That runs in training mode, and is not changed.
        batch_size: Examples in a batch, the probe's included.
        num_batches: s.
        num_samples: N.
        rng: A seed or generator, as for ``numpy.random.default_rng``.
        axis: The feature axis. By default it is a layer's own, or 1 for a PyTorch module, and
            otherwise the last.

    Example:
        >>> data = np.random.default_rng(0).normal(size=(5000, 16))
        >>> [round(snd(data, m, batch_size=256, num_batches=50, rng=0), 1) for m in ("bn", "zca")]
        [0.3, 0.5]
    """
    return snd_details(
        data,
        method,
        batch_size=batch_size,
        group_size=group_size,
        num_batches=num_batches,
        num_samples=num_samples,
        epsilon=epsilon,
        iterations=iterations,
        shrinkage=shrinkage,
        rng=rng,
        axis=axis,
    ).snd


def snd_details(
    data: Any,
    method: Normalizer,
    *,
    batch_size: int,
    group_size: int | None = None,
    num_batches: int = 200,
    num_samples: int = 20,
    epsilon: float = 1e-3,
    iterations: int = 5,
    shrinkage: float | str | None = 0,
    rng: Any = None,
    axis: int | None = None,
) -> Disturbance:
    """`snd` with its standard error, each probe's value and the normalized outputs.

    Example:
        >>> maps = np.random.default_rng(0).normal(size=(100, 5, 5, 8))
        >>> details = snd_details(maps, "zca", batch_size=10, num_batches=30, num_samples=4, rng=0)
        >>> details.outputs.shape, details.probes.shape
        ((30, 4, 8), (4, 3))
    """
    data = as_array("data", data)
    require_values("snd", data)
    xp, shape = namespace_of(data), tuple(data.shape)
    axis = layers.feature_axis(method) if axis is None else axis
    check_axis(axis, shape)
    if axis % len(shape) == 0:
        raise refuse("axis", axis, "another axis than the first, which holds the examples")
    if 0 in shape:
        raise refuse("data.shape", shape, "the shape of at least one sample")
    examples = f"the {shape[0]} examples in `data`"
    batch_size = check_count("batch_size", batch_size, 2, (shape[0], examples))
    num_samples = check_count("num_samples", num_samples, 1, (shape[0], examples))
    num_batches = check_count("num_batches", num_batches, 2)
    normalizing: AbstractContextManager[_Normalize]
    if callable(method):
        if group_size is not None:
            raise refuse("group_size", group_size, "None when `method` is a function or a layer")
        if shrinkage:
            raise refuse("shrinkage", shrinkage, "0 when `method` is a function or a layer")
        normalizing = _by_function(method, axis)
    else:
        settings = Settings(method, axis, group_size, epsilon, iterations, shrinkage)
        normalizing = nullcontext(_by_method(settings))
    require_finite("data", data)

    rng = np.random.default_rng(rng)
    positions = [n for i, n in enumerate(shape) if i not in (0, axis % len(shape))]
    chosen = rng.choice(shape[0], num_samples, replace=False)
    places = rng.integers(math.prod(positions), size=num_samples)

    def outputs_in_one_batch(share: NDArray[np.intp]) -> Array:
        others = rng.choice(shape[0], batch_size, replace=False)
        members = np.concatenate([chosen[share], others[~np.isin(others, chosen[share])]])
        rows = np.arange(len(share)) * math.prod(positions) + places[share]
        return normalize(xp.rows(data, members[:batch_size]), rows)

    per_batch = 1 + batch_size // _EXAMPLES_PER_PROBE
    shares = np.array_split(np.arange(num_samples), -(-num_samples // per_batch))
    with normalizing as normalize:
        batches = [list(map(outputs_in_one_batch, shares)) for _ in range(num_batches)]
    outputs = xp.stack(list(map(xp.concat, batches)))
    probes = np.column_stack([chosen, *(np.unravel_index(places, positions) if positions else ())])
    return disturbance(xp, outputs, probes)


def disturbance(xp: Namespace, outputs: Array, probes: NDArray[np.intp]) -> Disturbance:
    """Eq. 3 over outputs of shape (batches, probes, features)."""
    distances = xp.linalg.vector_norm(outputs - xp.mean(outputs, axis=0), axis=-1)
    per_sample, per_batch = xp.mean(distances, axis=0), xp.mean(distances, axis=1)
    variance = sum(
        float(xp.var(means, correction=1)) / means.shape[0] if means.shape[0] > 1 else math.nan
        for means in (per_sample, per_batch)
    )
    scale = float(xp.mean(xp.linalg.vector_norm(outputs, axis=-1)))
    return Disturbance(
        float(xp.mean(per_sample)), math.sqrt(variance), scale, per_sample, outputs, probes
    )


def _vectors(xp: Namespace, batch: Array, axis: int, rows: NDArray[np.intp]) -> Array:
    """The feature vectors of ``batch`` with the given numbers."""
    order = [i for i in range(batch.ndim) if i != axis % batch.ndim]
    last = xp.permute_dims(batch, (*order, axis % batch.ndim))
    return xp.rows(xp.reshape(last, (-1, batch.shape[axis])), rows)


def _by_method(settings: Settings) -> _Normalize:
    def normalize(batch: Array, rows: NDArray[np.intp]) -> Array:
        xp, batch, _ = read("data", batch)
        plan = plan_for(xp, settings, batch)
        _, statistics = plan.prepare(batch)
        # Only the probes' outputs are needed, which saves the largest product.
        centered = _vectors(xp, xp.stop_gradient(batch), settings.axis, rows) - statistics.mean
        return plan.groups.apply(xp, statistics.whitening, centered)

    return normalize


@contextmanager
def _by_function(method: Callable[[Any], Any], axis: int) -> Iterator[_Normalize]:
    def normalize(run: Callable[[Any], Any], batch: Array, rows: NDArray[np.intp]) -> Array:
        given = read("data", batch)
        result = given.companion("method(batch)", run(given.array), tuple(batch.shape))
        outputs = given.xp.stop_gradient(_vectors(given.xp, result, axis, rows))
        require_finite("method(batch)", outputs)
        return outputs

    with layers.in_training(method) as function:
        yield partial(normalize, function)
