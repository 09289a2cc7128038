"""Scoring a model in training, on parts of the data and without a trace."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import to_numpy
from bwref.internal import comparison


@contextmanager
def restoring(variables: Iterable[Any]) -> Iterator[None]:
    """A scope after which these variables have their present values again."""
    before = [(variable, np.array(to_numpy(variable))) for variable in variables]
    try:
        yield
    finally:
        for variable, value in before:
            variable.assign(value)


def jackknife(
    model: keras.Model, metric: str, batches: Iterable[Any], length: int | None
) -> tuple[tuple[float, ...], int]:
    """The score on the batches without each part of their examples in turn, and their number.

    A Keras metric keeps sums over the examples, as it must to work on several devices. So one pass
    is enough: the sums without a part are the sums of all the others.
    """
    parts: dict[int, list[Any]] = {}
    cuts = math.ceil(comparison.PARTS / (length or comparison.PARTS))
    pieces = (piece for batch in batches for piece in _pieces(batch, cuts))
    examples = 0.0
    for index, (piece, weight) in enumerate(pieces):
        examples += weight * model_data.examples_in(piece)
        model.reset_metrics()
        model.test_on_batch(*piece)
        variables = model.metrics_variables
        sums = parts.setdefault(index % comparison.PARTS, [0.0] * len(variables))
        sums[:] = (old + weight * _float64(new) for old, new in zip(sums, variables, strict=True))

    totals, scores = [sum(each) for each in zip(*parts.values(), strict=True)], []
    for part in parts.values():
        for variable, total, own in zip(variables, totals, part, strict=True):
            variable.assign(np.asarray(total - own).astype(variable.dtype))
        scores.append(number(model.get_metrics_result()[metric]))
    return tuple(scores), round(examples)


def _pieces(batch: Any, cuts: int) -> Iterator[tuple[Any, float]]:
    """A batch in pieces, each with the weight that its sums count by.

    A piece repeats its examples to fill the batch, since another shape would need another trace,
    and some models take only one.
    """
    if cuts == 1 or not all(isinstance(leaf, np.ndarray) for leaf in model_data.leaves(batch)):
        yield batch, 1.0
        return
    size = model_data.count(batch)
    for first in range(min(cuts, size)):
        rows = np.arange(first, size, cuts)
        yield model_data.take(batch, np.resize(rows, size)), len(rows) / size


def number(value: Any) -> float:
    """A metric with one value for each class counts by their mean."""
    return float(np.mean(to_numpy(value)))


def _float64(variable: Any) -> Any:
    return to_numpy(variable).astype(np.float64)
