"""Running a model on sampled batches while its norm layers are watched."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.checks import check_count
from bwref._batch.settings import DEFAULT_GROUP_SIZE
from bwref._tools.adapter import Adapter, advice_on_pixels
from bwref._tools.checking import rounding
from bwref._tools.diagnosis import advice, findings
from bwref._tools.diagnosis.fitted import FittedObserver
from bwref._tools.diagnosis.observer import MAX_FEATURES, Observer
from bwref._tools.diagnosis.report import Report
from bwref._version import __version__

_MAX_PROBE_EXAMPLES = 16
_EXAMPLES_FOR_MOMENTS = 2048


def examples_wanted(batch_size: int, num_batches: int) -> int:
    """How many examples a diagnosis can use. The arguments are checked."""
    batch_size = check_count("batch_size", batch_size, 2)
    return max(_EXAMPLES_FOR_MOMENTS, check_count("num_batches", num_batches, 4) * batch_size)


def diagnose(
    adapter: Adapter,
    norms: Mapping[str, Any],
    run: Callable[[NDArray[np.intp], bool], None],
    *,
    name: str,
    total: int,
    batch_size: int,
    num_batches: int,
    rng: Any,
    per_example: Iterable[str],
) -> Report:
    """The report on these norms of the model ``name``.

    Args:
        run: Calls the model on the examples with the given indices, with dropout on or off.
        total: How many examples there are.
        per_example: The paths of the layers that whiten each example, which get only a note.
    """
    # A batch of all the data would always be the same, and so would seem to have no noise.
    half = (total // 2, f"half of the {total} examples read from `data`, so that batches differ")
    batch_size = check_count("batch_size", batch_size, 2, half)

    rng = np.random.default_rng(rng)
    probes = min(_MAX_PROBE_EXAMPLES, max(1, batch_size // 4))
    count = max(int(num_batches), min(total, _EXAMPLES_FOR_MOMENTS) // (batch_size - probes))
    distinct = min(count, (total - probes) // (batch_size - probes))  # batches without a repeat
    observers: dict[tuple[str, int], Observer] = {}
    fitted: dict[str, FittedObserver] = {}
    calls: Counter[str] = Counter()

    def observe(path: str, x: Any, mask: Any) -> None:
        calls[path] += 1
        key = (path, calls[path])
        if key not in observers:
            norm = adapter.view(norms[path])
            observers[key] = Observer(norm, rounding(x.dtype), probes, num_batches, rng)
        observers[key].add(x, mask, with_dropout=with_dropout, half=part)

    def observe_fitted(path: str, y: NDArray[Any], centers: bool) -> None:
        if part is not None and not with_dropout:
            fresh = y[len(y) * probes // batch_size :]
            fitted.setdefault(path, FittedObserver(distinct, rng)).add(fresh, part, centers=centers)

    with adapter.watching(norms, observe), adapter.watching_fitted(observe_fitted):
        for index, rows in enumerate(_batches(rng, total, batch_size, probes, count)):
            part = index % 2 if index < distinct else None
            for with_dropout in (False, True):
                calls.clear()
                run(rows, with_dropout)

    # Probes, and batches drawn from few examples, vary less than batches in training do.
    correction = ((batch_size - 1) / (batch_size - probes) * total / (total - batch_size)) ** 0.5
    different, layers, notes = min(count, total / (batch_size - probes)), [], []
    for (path, call), observer in observers.items():
        label = path if call == 1 else f"{path} (call {call})"
        if problem := observer.problem():
            notes.append(f"{label} is left out: {problem}.")
            continue
        layers.append(findings.examine(label, observer, correction, different))
        if observer.features > MAX_FEATURES:
            notes.append(f"{label} is judged by its first {observer.width:,} features.")
    called = {path for path, _ in observers}
    notes += [
        f"{path} is left out: the model did not call it." for path in norms if path not in called
    ]
    notes += [
        f"{path} is left out: it whitens each example by a matrix of its own."
        for path in per_example
    ]
    of_fitted = tuple(filter(None, (each.examine(path) for path, each in fitted.items())))
    if not (layers or of_fitted):
        raise ValueError(f"No layer of {name!r} could be measured. {' '.join(notes)}")
    notes += advice_on_pixels(adapter)
    limits = (advice.MAX_NOISE, DEFAULT_GROUP_SIZE)
    found = (tuple(layers), tuple(notes), *limits, __version__, of_fitted)
    return Report(name, batch_size, count, *found)


def _batches(
    rng: np.random.Generator, total: int, batch_size: int, probes: int, count: int
) -> Iterator[NDArray[np.intp]]:
    """Batches that all start with the same probes, and repeat no other example before they must."""
    size = batch_size - probes
    drawn = rng.choice(total, min(total, probes + count * size), replace=False)
    chosen, others = np.split(drawn, [probes])
    for index in range(count):
        start = index % (len(others) // size) * size
        if start == 0:
            rng.shuffle(others)
        yield np.concatenate([chosen, others[start : start + size]])


def require_finite(arrays: Iterable[NDArray[Any]], rows: NDArray[np.intp]) -> None:
    """Refuse a batch with NaN or infinity, by the example's index in the data."""
    for array in arrays:
        if array.dtype.kind == "f":
            bad = rows[~np.isfinite(array.reshape(len(rows), -1)).all(axis=1)]
            if len(bad):
                raise ValueError(
                    f"`data` must be finite, but example {bad[0]} holds NaN or infinity"
                )
