"""The arithmetic of `whitening_mse`."""

import math
from typing import Any

import numpy as np

from bwref._arrays.checks import check_count, check_number
from bwref._arrays.inputs import read
from bwref._arrays.namespaces import Array, Namespace
from bwref._batch.settings import Settings
from bwref._matrices.moments import Moments, divisor
from bwref._matrices.solve import differentiable_whitening
from bwref._variants.examples import MeasuredExamples


def loss(
    views: Any, slice_size: int | None, epsilon: float, permutation: Any, *, compiled: bool
) -> Any:
    xp, stacked = _stacked(views)
    count, rows, features = xp.shape(stacked)
    shrinkage = check_number("epsilon", epsilon, "a number from 0 to 1", most=1)
    settings = Settings(method="cholesky", epsilon=shrinkage)
    groups = settings.groups(stacked.shape)
    if (compiled or isinstance(rows, int)) and 0 < rows <= features:
        raise _too_few(
            f"A batch of {int(rows)} rows", features, "a larger batch (drop a short last one)"
        )
    runs: Any = 1
    if slice_size is not None:
        size = check_count("slice_size", slice_size, 2)
        if size <= features:
            raise _too_few(f"slice_size={size}", features, "a larger `slice_size`")
        larger = (rows + size + abs(rows - size)) // 2  # as `max`, which cannot take a symbol
        runs = larger // size

    # Runs differ in length by at most one, and the shorter ones get a masked row.
    length = -(-rows // runs)
    bounds = xp.counting(runs + 1) * rows // runs
    places = bounds[:-1, None] + xp.counting(length)[None, :]
    kept = places < bounds[1:, None]
    places = xp.reshape(places * xp.cast(kept, places.dtype), (-1,))
    if permutation is not None:
        orders = _orders(xp, permutation, stacked.shape[1], compiled)
        places = xp.reshape(xp.take(orders, places, axis=1), (-1,))
    repeats = 1 if permutation is None else xp.shape(orders)[0]
    n = count * repeats * runs
    mask = xp.reshape(xp.broadcast_to(kept, (count * repeats, runs, length)), (n, length))

    def run(x: Array, mask: Array) -> tuple[None, Array]:
        x = xp.permute_dims(xp.reshape(x, (n, length, features)), (0, 2, 1))
        examples = MeasuredExamples(xp, x, groups, mask)
        size, mean, covariance = examples.moments.joined()
        scale = (1 - shrinkage) * size / divisor(xp, size - 1)
        moments = Moments(size, mean, scale[..., None, None] * covariance)
        z = examples.map(differentiable_whitening(xp, settings, moments))
        squares = xp.sum(z * z, axis=1, keepdims=True)
        unit = z / xp.sqrt(xp.where(squares > 1e-24, squares, 1.0))
        unit = xp.reshape(unit, (count, repeats * runs, features, length))
        # The square of the views' sum holds the cosine of every pair twice.
        cosines = (xp.sum(xp.sum(unit, axis=0) ** 2) - xp.sum(unit * unit)) / (count - 1)
        total = xp.sum(size)
        too_few = (total > 0) & (xp.min(size) <= features)
        return None, xp.where(too_few, math.nan, 2 * (total - cosines) / divisor(xp, total))

    return xp.run_step(run, xp.take(stacked, places, axis=1), mask)[1]


def _too_few(cause: str, features: int, cure: str) -> ValueError:
    return ValueError(
        f"{cause} cannot whiten {features} features: the covariance is singular, so the last "
        "features would hardly count. It takes more rows than features, at best twice as many. "
        f"Use {cure}, or give the embeddings fewer features."
    )


def _stacked(views: Any) -> tuple[Namespace, Array]:
    listed = isinstance(views, list | tuple)
    given = [read("views", view) for view in (views if listed else [views])]
    shapes = [tuple(each.array.shape) for each in given]
    known = [[n for n in lengths if n is not None] for lengths in zip(*shapes, strict=False)]
    ranks_fit = all(len(shape) == (2 if listed else 3) for shape in shapes)
    lengths_fit = all(n == lengths[0] for lengths in known for n in lengths)
    count = len(shapes) if listed else ranks_fit and shapes[0][0]
    if not (ranks_fit and count and count >= 2 and lengths_fit):
        raise ValueError(
            "`views` must be two or more arrays of one shape (batch, features), and their number "
            f"known. Received the shapes {shapes}"
        )
    lead = next((x for x in given if not isinstance(x.array, np.ndarray)), given[0])
    if not listed:
        return lead.xp, lead.array
    return lead.xp, lead.xp.stack([lead.adopt("views", each.array) for each in given])


def _orders(xp: Namespace, permutation: Any, rows: Any, compiled: bool) -> Array:
    orders = xp.indices(permutation)
    orders = orders[None, :] if len(orders.shape) == 1 else orders
    fits = len(orders.shape) == 2 and (rows is None or orders.shape[1] in (None, rows))
    if fits and not compiled and xp.is_concrete(orders):
        values = xp.to_numpy(orders)
        whole = (
            not isinstance(permutation, np.ndarray | list)
            or np.asarray(permutation).dtype.kind in "iu"
        )
        fits = (
            whole
            and len(values) > 0
            and bool((np.sort(values) == np.arange(values.shape[1])).all())
        )
    if not fits:
        raise ValueError(
            f"`permutation` must hold each index of the {rows} rows once, in each order"
        )
    return orders
