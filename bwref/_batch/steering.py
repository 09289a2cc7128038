"""``momentum="auto"``: a moving average that hurries while it lags, and rests when it does not.

Each group watches the *level* of its features, which is their mean plus their deviation. A slow
average, with the paper's momentum of 0.9, follows that level and misses each batch by some vector.
The misses are whitened, since that is how they would reach the output. Their *persistence* is

    p = ‖average of the misses‖² / average of ‖miss‖².

It is about 0.03 if the misses are noise, or swing to and fro as with badly shuffled data. It rises
towards 1 while the weights carry the level one way. The batch gets a weight of ``12 p²``, up to 1.
The square makes little of p near 0.1, which a single odd batch gives however far out it is, and
which noise in only a few directions reaches by chance.

At rest the weight is 0.1, since a slow drift can hide under large swings. But ten small batches
make a noisy average, so for batches of m samples it sinks on to ``m / 10,000``, though not below
0.01. It sinks as ``4 / t`` does, slowly enough that the average forgets what came before.

A method that whitens fully amplifies whatever direction the average has missed, and one batch of
few samples misses many. So unless its shrinkage is "auto", the weight stops at ``m / 16 g``.

The slow average starts at 0, which every level misses. So a new layer hurries for some 50 steps,
and loses its initial statistics even if only their correlations were wrong.
"""

from typing import Any, NamedTuple

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace

_USUAL_WEIGHT = 0.1
"""That of the rule's own averages, and of a layer's first batch."""

_GAIN = 12
_SAMPLES_AT_REST, _LEAST_WEIGHT = 10_000, 0.01
_SAMPLES_PER_FEATURE = 16
_TINY = 1e-30


class Steering(NamedTuple):
    """What a layer remembers of its recent batches. All zeros means that it has seen none.

    Each field has one value for each feature, so that together they are one array of shape
    (7, features). The last four repeat their group's value.
    """

    level: Any  # the slow average
    deviation: Any  # that of the deviations alone
    miss: Any  # the average of the misses
    squared_miss: Any  # the average of their squared lengths, whitened
    weight: Any  # on the last full batch
    last_samples: Any
    usual_samples: Any  # the more of the last two batches, so not an epoch's short last one


def steering_shape(features: int) -> tuple[int, int]:
    return (len(Steering._fields), features)


def counted(xp: Namespace, old: Steering, samples: Array, usable: Array) -> Steering:
    """``old`` with a batch of so many samples noted, if it is usable."""
    usual = xp.where(old.last_samples > samples, old.last_samples, samples)
    return old._replace(
        last_samples=xp.where(usable, samples, old.last_samples),
        usual_samples=xp.where(usable, usual, old.usual_samples),
    )


def steered(
    xp: Namespace,
    old: Steering,
    mean: Array,
    covariance: Array,
    whitening: Array,
    usable: Array,
    *,
    whitens_fully: bool,
) -> Steering:
    """``old`` after the batch that was just `counted`, with the weight that it earns."""
    groups, started = Groups.of(mean, covariance), old.weight > 0

    def averaged(average: Array, value: Array) -> Array:
        return average + _USUAL_WEIGHT * (value - average)

    deviation = _deviation(xp, groups, covariance)
    usual_deviation = xp.where(started, averaged(old.deviation, deviation), deviation)
    # G divides by the batch's own deviations, which in a small batch can be tiny by chance.
    steadier = deviation / (usual_deviation + _TINY)

    miss = mean + deviation - old.level
    average_miss = averaged(old.miss, miss)
    own, of_average = _squared_lengths(
        xp, groups, whitening, steadier * miss, steadier * average_miss
    )
    squared_miss = averaged(old.squared_miss, own)
    persistence = of_average / (squared_miss + _TINY)

    resting, sunk = old.usual_samples / _SAMPLES_AT_REST, old.weight / (1 + old.weight / 4)
    at_least = _clipped(xp, xp.where(sunk > resting, sunk, resting), _LEAST_WEIGHT, _USUAL_WEIGHT)
    at_most: Array | float = 1.0
    if whitens_fully:
        enough = _SAMPLES_PER_FEATURE * groups.size
        at_most = _clipped(xp, old.usual_samples / enough, _USUAL_WEIGHT, 1.0)
    weight = _clipped(xp, _GAIN * persistence * persistence, at_least, at_most)
    weight = xp.where(started, weight, _USUAL_WEIGHT)

    # A short batch misses by far more than a full one, and would drown dozens of later misses.
    telling = usable & (2 * old.last_samples > old.usual_samples) & xp.isfinite(squared_miss)
    new = (old.level + _USUAL_WEIGHT * miss, usual_deviation, average_miss, squared_miss, weight)
    kept = [xp.where(telling, after, before) for after, before in zip(new, old, strict=False)]
    return Steering._make([*kept, old.last_samples, old.usual_samples])


def batch_weight(xp: Namespace, steering: Steering) -> Array:
    """The weight on the last batch. A short batch has a smaller one."""
    full = xp.where(steering.weight > 0, steering.weight, _USUAL_WEIGHT)
    share: Array = steering.last_samples / (steering.usual_samples + _TINY)
    return full * share


def at_rest(xp: Namespace, mean: Array, covariance: Array, samples: float) -> Array:
    """The steering of exact statistics, for a layer that trains on batches of ``samples``."""
    deviation = _deviation(xp, Groups.of(mean, covariance), covariance)
    others = (0 * mean + value for value in (0, 0, _USUAL_WEIGHT, samples, samples))
    return xp.stack([mean + deviation, deviation, *others])


def _deviation(xp: Namespace, groups: Groups, covariance: Array) -> Array:
    # Written as the `-cor` methods write it, so that a compiler sums only once.
    variances = xp.sum(covariance * xp.identity(groups.size, covariance), axis=-1)
    return xp.sqrt(groups.unstack(xp, variances))


def _squared_lengths(xp: Namespace, groups: Groups, whitening: Array, *vectors: Array) -> Any:
    """Each vector's ``‖G v‖²`` in each group. They are stacked, to share a GPU's kernels."""
    rows = xp.stack([groups.stack(xp, vector) for vector in vectors])[..., None, :]
    whitened = xp.sum(rows * whitening, axis=-1, keepdims=True)
    totals = xp.unstack(xp.sum(whitened * whitened, axis=-2))
    return [groups.unstack(xp, xp.broadcast_to(each, groups.shape[:2])) for each in totals]


def _clipped(xp: Namespace, x: Array, least: Array | float, most: Array | float) -> Array:
    return xp.where(x > least, xp.where(x < most, x, most), least)
