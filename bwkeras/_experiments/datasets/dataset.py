"""From arrays as they were saved to a checked data set with class indices and a test split."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwkeras._experiments import UserError

# Readers check sizes from a file's header, before they read its values.
MAX_BYTES = 4 * 2**30
MAX_SAMPLE_VALUES = 2**18  # The MLP's first kernel is then 256 MiB.
MAX_CLASSES = 10_000

_TEST_FRACTION = 0.2

_MAX_OFFSET = 2**12
"""How far values may lie from zero, in multiples of their range, before `centered` moves them.

At this distance, float32 still tells 2,000 values apart within the range.
"""


@dataclass(frozen=True)
class Examples:
    """Inputs and labels, both with samples along the first axis."""

    x: NDArray[Any]
    y: NDArray[Any]

    def __len__(self) -> int:
        return len(self.x)


@dataclass(frozen=True)
class RawData:
    """What a reader found, unchecked, and what it wants the user to know."""

    train: Examples
    test: Examples | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """Finite, unscaled inputs, with labels that index `classes`."""

    name: str
    source: str
    train: Examples
    test: Examples
    classes: list[int] | list[str]
    notes: tuple[str, ...]
    shift: NDArray[np.float64] | None = None
    """What `centered` has subtracted from the inputs, if anything."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.train.x.shape[1:]

    def print_notes(self) -> None:
        for note in self.notes:
            print(f"Note: {note}.", flush=True)


def check_bytes(size: int, what: str) -> None:
    """Refuse data that would take more than `MAX_BYTES` in memory."""
    if size > MAX_BYTES:
        raise UserError(
            f"{what} would take {size / 2**30:,.1f} GiB in memory, "
            f"and the limit is {MAX_BYTES / 2**30:g} GiB"
        )


def check_sample_values(count: int) -> None:
    """Refuse samples of more than `MAX_SAMPLE_VALUES` values."""
    if count > MAX_SAMPLE_VALUES:
        raise UserError(f"a sample has {count:,} values, and the limit is {MAX_SAMPLE_VALUES:,}")


def assemble(raw: RawData, *, name: str, source: str, seed: int) -> Dataset:
    """Check `raw`, hold out test samples if it has none, and number its classes in order."""
    train, notes = _checked(raw.train, "training"), raw.notes
    classes = np.unique(train.y)
    if len(classes) < 2:
        raise UserError(f"there is only one class, {classes[0].item()!r}; at least two are needed")
    if len(classes) > MAX_CLASSES:
        raise UserError(f"there are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")
    if raw.test is None:
        train, test = _split(train, seed)
        notes += (f"{_TEST_FRACTION:.0%} of each class is held out for testing",)
    else:
        test = _checked(raw.test, "test")
        _require_the_same_columns(raw.train.y, raw.test.y)
    if train.x.shape[1:] != test.x.shape[1:]:
        raise UserError(
            f"training samples have shape {train.x.shape[1:]}, but test samples {test.x.shape[1:]}"
        )
    if raw.test is not None:
        _require_the_same_scale(train.x, test.x)
    if unseen := set(test.y.tolist()) - set(classes.tolist()):
        raise UserError(f"the test class {min(unseen)!r} has no training samples")
    train, test = (
        Examples(part.x, np.searchsorted(classes, part.y).astype(np.int32))
        for part in (train, test)
    )
    return Dataset(name, source, train, test, classes.tolist(), notes)


def centered(data: Dataset) -> Dataset:
    """Move values to zero in float64, where float32 would round away how they differ.

    A model's first layer could not do it, since its inputs are rounded to float32 already.
    """
    x = data.train.x
    if np.can_cast(x.dtype, np.float32):
        return data
    low, high = value_range(x)
    middle = low / 2 + high / 2
    far = (high > low) & (np.abs(middle) > _MAX_OFFSET * (high - low))
    if not far.any():
        return data
    shift = np.where(far, middle, 0.0)
    train, test = (Examples(part.x - shift, part.y) for part in (data.train, data.test))
    columns = ", ".join(map(str, np.flatnonzero(far)))
    where = f"column(s) {columns}" if far.ndim else "the values"
    note = (
        f"{where} lie too far from 0 for float32, so their middle is subtracted first; a saved "
        "model needs the same, and results.json has it as data.input_shift"
    )
    return replace(data, train=train, test=test, notes=(*data.notes, note), shift=shift)


def value_range(x: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The least and largest values. Pixels share one range, and a table's columns each have one."""
    axis = 0 if x.ndim == 2 and x.dtype != np.uint8 else None
    return np.asarray(x.min(axis), np.float64), np.asarray(x.max(axis), np.float64)


def _checked(samples: Examples, part: str) -> Examples:
    x, y = samples.x, samples.y
    if x.ndim == 0 or y.ndim == 0:
        raise UserError(f"the {part} inputs and labels must be arrays, not single values")
    if len(x) != len(y):
        raise UserError(f"there are {len(x):,} {part} inputs but {len(y):,} labels")
    if x.size == 0:
        raise UserError(f"the {part} inputs are empty: their shape is {x.shape}")
    return Examples(_inputs(x, part), _labels(y, part))


def _inputs(x: NDArray[Any], part: str) -> NDArray[Any]:
    if x.dtype.kind not in "biuf":
        raise UserError(f"the {part} inputs must be real numbers, but their dtype is {x.dtype}")
    check_sample_values(x[0].size)
    x = x[:, None] if x.ndim == 1 else x
    # A sample's extremes show its NaNs too, and take no copy of the data.
    within_sample = tuple(range(1, x.ndim))
    largest = np.finfo(np.float32).max
    usable = (x.min(within_sample) >= -largest) & (x.max(within_sample) <= largest)
    if not usable.all():
        raise UserError(
            f"the {part} input at index {usable.argmin()} holds NaN, infinity "
            "or a value too large for float32"
        )
    return x


def _labels(y: NDArray[Any], part: str) -> NDArray[Any]:
    """Return one integer or string a sample."""
    if y.size == len(y):
        y = y.reshape(-1)
    elif y.ndim == 2 and y.dtype.kind in "biuf" and _is_one_hot(y):
        y = y.argmax(axis=1)
    else:
        raise UserError(
            f"the {part} labels have shape {y.shape} but are not one-hot; "
            "each sample needs exactly one class"
        )
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8", "backslashreplace")
    if y.dtype.kind == "U":  # An accent may be stored with its letter, or after it.
        names, indices = np.unique(y, return_inverse=True)
        return np.array([unicodedata.normalize("NFC", name) for name in names])[indices]
    if y.dtype.kind in "iu":
        return y
    if y.dtype.kind not in "bf":
        raise UserError(f"the {part} labels must be integers or strings, not {y.dtype}")
    with np.errstate(invalid="ignore"):
        integers = y.astype(np.int64)
    if not (whole := integers == y).all():
        index = whole.argmin()
        raise UserError(
            f"the {part} label at index {index} is {y[index]}, "
            "but a class must be a whole number or a string"
        )
    return integers


def _require_the_same_columns(train: NDArray[Any], test: NDArray[Any]) -> None:
    """One-hot labels that were made for each part by itself lack a column for each absent class."""
    widths = [y.size // len(y) for y in (train, test)]
    if min(widths) > 1 and widths[0] != widths[1]:
        raise UserError(
            f"the one-hot training labels have {widths[0]} columns, but the test labels "
            f"{widths[1]}, so a column may not mean the same class in both; encode them together"
        )


def _require_the_same_scale(train: NDArray[Any], test: NDArray[Any]) -> None:
    """Refuse parts of which only one was scaled, as from 0..255 to 0..1."""

    def sizes(x: NDArray[Any]) -> Any:
        """The range of most samples' largest magnitudes."""
        within_sample = tuple(range(1, x.ndim))
        extremes = np.array([x.min(within_sample), x.max(within_sample)], np.float64)
        return np.quantile(np.abs(extremes).max(axis=0), [0.05, 0.95])

    first, second = sizes(train), sizes(test)
    if 0 < 10 * min(first[1], second[1]) < max(first[0], second[0]):
        raise UserError(
            f"most training samples reach {first[0]:.3g} to {first[1]:.3g}, but test samples "
            f"{second[0]:.3g} to {second[1]:.3g}; scale both alike"
        )


def _is_one_hot(y: NDArray[Any]) -> bool:
    return bool(np.all(np.count_nonzero(y, axis=1) == 1) and np.all(y.max(axis=1) == 1))


def _split(samples: Examples, seed: int) -> tuple[Examples, Examples]:
    """Hold out a share of each class. A class too small to share stays in training."""
    rng = np.random.default_rng(seed)
    _, indices, counts = np.unique(samples.y, return_inverse=True, return_counts=True)
    held_out = np.zeros(len(samples), bool)
    for index, count in enumerate(counts):
        members = np.flatnonzero(indices == index)
        held_out[rng.permutation(members)[: round(count * _TEST_FRACTION)]] = True
    if not held_out.any():
        raise UserError("too few samples to hold out a test set: no class has three or more")
    return (
        Examples(samples.x[~held_out], samples.y[~held_out]),
        Examples(samples.x[held_out], samples.y[held_out]),
    )
