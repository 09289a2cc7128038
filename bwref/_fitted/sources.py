"""From data in any form, in one pass, to its summary."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import array_api_compat
import numpy as np

from bwref._arrays.checks import refuse
from bwref._arrays.inputs import read, refuse_unfittable, require_finite, sliceable
from bwref._arrays.namespaces import namespace_of
from bwref._fitted import dask
from bwref._fitted.axes import Layout, check_axes
from bwref._fitted.options import Options
from bwref._fitted.summary import Summary
from bwref._matrices.moments import Moments
from bwref._matrices.ridge import is_not_covariance


def summarize(data: Any, options: Options, axis: Any) -> Summary:
    if isinstance(data, Moments):
        return _from_moments(data, options, axis)
    refuse_unfittable("data", data)
    if is_array(data):
        return add(None, "data", data, options, axis)
    if isinstance(data, str | bytes | dict) or not isinstance(data, Iterable):
        raise TypeError(
            "`data` must be an array, an iterable of arrays, or Moments. "
            f"Received: {type(data).__name__}"
        )
    summary = None
    for index, chunk in enumerate(data):
        if isinstance(chunk, tuple) and any(hasattr(part, "shape") for part in chunk):
            raise TypeError(f"`data[{index}]` must be one array, without labels. Received: a tuple")
        summary = add(summary, f"data[{index}]", chunk, options, axis)
    if summary is None:
        raise ValueError("`data` holds no chunks. If it is an iterator, it may have been used up.")
    return summary


def is_array(data: Any) -> bool:
    """A list is an array if it holds numbers or rows, and chunks if it holds larger arrays."""
    if isinstance(data, list | tuple):
        return bool(data) and len(getattr(data[0], "shape", ())) < 2
    return hasattr(data, "shape")


def add(summary: Summary | None, name: str, x: Any, options: Options, axis: Any = -1) -> Summary:
    """A summary that also covers the array ``x``."""
    x, order = sliceable(name, x), Summary.order_for(options)
    layout = Layout.of(x.shape, axis)
    summary = summary or Summary(layout, order)
    summary.layout.check(name, x.shape)
    options.check_features(layout.features)
    if order not in ("none", summary.order):
        if summary.moments is not None:
            allowed = "asked for from the first chunk on, with the same method, to be estimated"
            raise refuse("shrinkage", options.shrinkage, allowed)
        summary = replace(summary, order=order)
    if array_api_compat.is_dask_array(x):
        return dask.reduce_blocks(x, summary)
    return summary.extend(name, x)


def _from_moments(moments: Moments, options: Options, axis: Any) -> Summary:
    if Summary.order_for(options) != "none":
        allowed = "a number or None for Moments, which lack the fourth moments that it needs"
        raise refuse("shrinkage", options.shrinkage, allowed)
    arrays, epsilon = [], 0.0
    for name, value in moments._asdict().items():
        xp, array, _ = read(f"data.{name}", value)
        require_finite(f"data.{name}", array)
        arrays.append(xp.to_numpy(array).astype(np.float64))
        epsilon = xp.epsilon(array)  # The covariance comes last.
    count, mean, covariance = arrays
    features = mean.size
    if mean.ndim != 1 or covariance.shape != (1, features, features):
        allowed = f"{(1, features, features)}: one group, as from `moments` without `group_size`"
        raise refuse("data.covariance.shape", covariance.shape, allowed)
    constant = np.diag(np.diagonal(covariance[0]) == 0)
    judged = (covariance + constant).astype(np.float32 if epsilon > 1e-10 else np.float64)
    if is_not_covariance(namespace_of(judged), judged)[0]:
        raise ValueError("`data.covariance` must be symmetric and positive semi-definite")
    last, *others = check_axes(axis)
    if others or last >= 0:
        raise refuse("axis", axis, "one negative integer for Moments, which have no axes to count")
    options.check_features(features)
    return Summary(
        Layout((features,), -1 - last),
        "none",
        round(float(count)),
        moments=Moments(count, mean, covariance),
        data_epsilon=epsilon,
        product_epsilon=epsilon,
    )
