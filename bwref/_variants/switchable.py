"""Switchable whitening (Pan et al., 2019): by a learned mixture of several statistics.

The mean and the covariance each have softmax weights. A covariance stays centred on its own mean.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from bwref._arrays.checks import refuse
from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace
from bwref._arrays.replicas import Replicas
from bwref._batch.recovery import combine
from bwref._batch.running import State, Statistics, check_variables
from bwref._batch.settings import Settings, check_mask
from bwref._batch.shrinkage import shrunk
from bwref._matrices.moments import Moments, SplitMoments, across_replicas, divisor
from bwref._matrices.solve import differentiable_whitening
from bwref._variants.examples import MeasuredExamples, Planes, transform

KINDS = ("batch", "instance", "layer")


class Parameters(NamedTuple):
    """A scale and a shift or None, and a logit for each statistic. Tied logits are one array."""

    weight: Array | None
    bias: Array | None
    mean_logits: Array
    covariance_logits: Array


def checked_kinds(kinds: Any) -> tuple[str, ...]:
    listed = tuple(kinds) if isinstance(kinds, list | tuple) else ()
    if not ("batch" in listed and all(x in KINDS and listed.count(x) == 1 for x in listed)):
        allowed = "a list of 'batch' and any of 'instance' and 'layer', each at most once"
        raise refuse("statistics", kinds, allowed)
    return listed


def whiten(
    xp: Namespace,
    settings: Settings,
    kinds: Sequence[str],
    x: Array,
    parameters: Parameters,
    state: State | None,
    mask: Array | None = None,
    replicas: Replicas | None = None,
) -> tuple[Array, Statistics | None]:
    """The output, by a running ``state`` or else by the batch, whose statistics then come too.

    Those are for a `MovingAverage`. Their covariance is shrunk, as it is in the mixture, but has no
    ridge.
    """
    check_mask(settings, x, mask)
    groups, replicas = settings.groups(x.shape), replicas if settings.synchronized else None
    check_variables(groups, parameters.weight, parameters.bias, state)

    def run(x: Array, parameters: Parameters, state: State | None, mask: Any) -> Any:
        planes = Planes(xp, x, settings.axis)
        examples = MeasuredExamples(
            xp, planes.flatten(x), groups, mask := planes.flatten_mask(mask)
        )
        own, statistics = examples.moments, None
        # For each kind of statistic: the example's mean less that kind's mean, and a covariance.
        if state is None:
            (count, mean, of_batch), apart = _of_batch(xp, groups, own, replicas)
            of_batch = shrunk(xp, settings.shrinkage, groups, count, of_batch)
            standardizing = _standardizing(xp, of_batch, settings.epsilon)
            statistics = Statistics(*map(xp.stop_gradient, (count, mean, of_batch, standardizing)))
            found = {"batch": (apart, of_batch)}
        else:
            # A copy: the backward pass may need it after the state has been updated.
            found = {"batch": ((own.pivot - state.mean) + own.offset, state.matrix + 0)}
        found["instance"] = (0 * own.offset, own.covariance)
        if "layer" in kinds:
            found["layer"] = _of_layer(xp, groups, own)
        aparts, covariances = zip(*(found[kind] for kind in kinds), strict=True)
        covariance = _mixed(xp, parameters.covariance_logits, covariances)
        # Every example gets a matrix of its own, with zeros for padding.
        covariance = xp.broadcast_to(
            covariance * groups.real(xp, covariance), xp.shape(own.covariance)
        )
        whitening = differentiable_whitening(
            xp, settings, Moments(own.size, own.offset, covariance)
        )
        matrices = combine(xp, groups, whitening, parameters.weight)
        shifts = transform(xp, groups, matrices, _mixed(xp, parameters.mean_logits, aparts))
        bias = 0 * shifts if parameters.bias is None else parameters.bias
        y = examples.map(matrices, shifts + bias)
        if mask is not None:
            y = xp.where(mask[:, None, :], y, xp.cast(bias, y.dtype)[..., None])
        return planes.restore(y), statistics

    return xp.run_step(run, x, parameters, state, mask)


def _mixed(xp: Namespace, logits: Array, parts: Sequence[Array]) -> Array:
    weights = xp.exp(logits - xp.stop_gradient(xp.max(logits, axis=0)))
    first, *others = (weights[i] * part for i, part in enumerate(parts))
    return sum(others, first) / xp.sum(weights)


def _of_batch(
    xp: Namespace, groups: Groups, own: SplitMoments, replicas: Replicas | None
) -> tuple[Moments, Array]:
    """The batch's moments follow from the examples', with no further pass."""
    count = xp.sum(own.size)
    share = own.size / divisor(xp, count)
    pivot = xp.sum(share * xp.stop_gradient(own.pivot + own.offset), axis=0)
    # Pivots are close to each other, so their difference is exact. An empty example has none.
    from_pivot = xp.where(own.size > 0, (own.pivot - pivot) + own.offset, 0.0)
    offset = xp.sum(share * from_pivot, axis=0)
    stacked = groups.stack(xp, apart := from_pivot - offset)
    each = own.covariance + stacked[..., :, None] * stacked[..., None, :]
    batch = SplitMoments(count, pivot, offset, xp.sum(share[..., None, None] * each, axis=0))
    if replicas:
        batch, moved = across_replicas(xp, batch, replicas)
        apart = apart - moved
    return batch.joined(), apart


def _standardizing(xp: Namespace, covariance: Array, epsilon: float) -> Array:
    """Batch norm's G, which stands in for the batch's. It is finite only if ``covariance`` is."""
    identity = xp.identity(covariance.shape[-1], covariance)
    variances = xp.sum(covariance * identity, axis=-1, keepdims=True)
    return identity / xp.sqrt(variances + max(epsilon, 1e-30)) + 0 * covariance


def _of_layer(xp: Namespace, groups: Groups, own: SplitMoments) -> tuple[Array, Array]:
    """One mean and one unbiased variance over all of an example's values."""
    means = (own.pivot - own.pivot[:, :1]) + own.offset
    apart = means - xp.sum(means, axis=1, keepdims=True) / groups.features
    identity = xp.identity(groups.size, apart)
    squares = xp.sum(own.covariance * identity, axis=(1, 2, 3)) + xp.sum(apart * apart, axis=1)
    count = own.size[:, 0]
    variance = squares * count / divisor(xp, count * groups.features - 1)
    return apart, variance[:, None, None, None] * identity
